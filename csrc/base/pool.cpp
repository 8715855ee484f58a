#include "base/pool.h"

#include <signal.h>

#include <chrono>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "base/per_process.h"
#include "base/system.h"

namespace h5fast {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

// Threads that were started for slow storage end after this, and give back their scratch memory.
constexpr auto kSpareThreadsStay = 2s;

// Waking a thread takes longer than a small task, so a thread looks for news before it sleeps.
void spin_until(auto ready) {
  const auto end = Clock::now() + 50us;
  while (!ready() && Clock::now() < end) {
#ifdef __x86_64__
    __builtin_ia32_pause();
#endif
  }
}

}  // namespace

class Pool {
 public:
  std::mutex mutex;

  // The methods need `mutex` held.
  void add(TaskSet& set) {
    if (std::find(open_.begin(), open_.end(), &set) == open_.end()) open_.push_back(&set);
    offers_.fetch_add(1, std::memory_order_relaxed);
    const int64_t unclaimed = set.allowed_ - set.next_ - set.place_kept_;
    const int wanted = static_cast<int>(std::min<int64_t>(set.width_ - set.active_, unclaimed));
    const int needed =
        set.width_ > set.threads_ ? running_ + wanted : wanted + set.active_ - set.place_kept_;
    usual_threads_ = std::max(usual_threads_, set.threads_);
    if (set.width_ > set.threads_) last_widened_ = Clock::now();
    while (threads_ < std::min(needed, TaskSet::kMostThreads) && start_thread()) ++threads_;
    for (int i = spinning_; i < wanted; ++i) wake_.notify_one();
  }

  void remove(TaskSet& set) { std::erase(open_, &set); }

  bool has_threads() const { return threads_ > 0; }

 private:
  bool start_thread() {
    if (!has_room_for_thread()) return false;
    // Signals sent to the process are for the host's threads.
    sigset_t blocked, before;
    sigfillset(&blocked);
    for (int own : {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGPROF}) sigdelset(&blocked, own);
    pthread_sigmask(SIG_BLOCK, &blocked, &before);
    bool started = true;
    try {
      std::thread([this] { serve(); }).detach();
    } catch (const std::exception&) {
      started = false;
    }
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    return started;
  }

  // Task sets that run side by side share their threads; they do not add them up.
  TaskSet* choose() const {
    for (TaskSet* set : open_) {
      const bool waits_mostly = set->width_ > set->threads_;
      if (set->has_tasks() && set->active_ < set->width_ &&
          (waits_mostly || running_ < set->threads_)) {
        return set;
      }
    }
    return nullptr;
  }

  void serve() {
    prepare_thread();
    std::unique_lock lock(mutex);
    for (bool just_worked = false;;) {
      if (TaskSet* set = choose()) {
        ++set->active_;
        ++running_;
        lock.unlock();
        while (set->run_one() && set->active_ <= set->width_) {
        }
        lock.lock();
        --running_;
        just_worked = set->width_ == set->threads_;
        if (--set->active_ == 0) set->left_.notify_all();
        if (choose()) wake_.notify_one();
      } else if (std::exchange(just_worked, false)) {
        const uint64_t seen = offers_;
        ++spinning_;
        lock.unlock();
        spin_until([&] { return offers_.load(std::memory_order_relaxed) != seen; });
        lock.lock();
        --spinning_;
      } else if (threads_ <= usual_threads_) {
        wake_.wait(lock);
      } else if (Clock::now() < last_widened_ + kSpareThreadsStay) {
        wake_.wait_for(lock, kSpareThreadsStay);
      } else {
        --threads_;
        return;
      }
    }
  }

  std::vector<TaskSet*> open_;
  std::condition_variable wake_;
  std::atomic<uint64_t> offers_{0};
  Clock::time_point last_widened_;
  int threads_ = 0, usual_threads_ = 0, running_ = 0, spinning_ = 0;
};

namespace {
PerProcess<Pool> pool;
}

TaskSet::TaskSet(int64_t tasks, int threads, std::function<void(int64_t)> run)
    : pool_(pool.get()), tasks_(tasks), threads_(threads), run_(std::move(run)), width_(threads) {}

TaskSet::~TaskSet() { cancel(); }

bool TaskSet::abandoned() const { return &pool_ != &pool.get(); }

bool TaskSet::run_one() {
  int64_t task = next_.load(std::memory_order_relaxed);
  do {
    if (task >= allowed_) return false;
  } while (!next_.compare_exchange_weak(task, task + 1, std::memory_order_relaxed));
  run_(task);
  done_.fetch_add(1, std::memory_order_relaxed);
  return true;
}

void TaskSet::offer(bool waiter_follows) {
  count(counters.offers, 1);
  const std::lock_guard lock(pool_.mutex);
  if (waiter_follows && !std::exchange(place_kept_, true)) ++active_;
  pool_.add(*this);
}

void TaskSet::set_width(int width) {
  const std::lock_guard lock(pool_.mutex);
  const int before = width_.exchange(width);
  count(counters.jobs_narrowed, width < before);
  if (width <= before) return;
  count(counters.jobs_widened, !std::exchange(was_widened_, true));
  pool_.add(*this);
}

bool TaskSet::wait_briefly(bool work) {
  const auto deadline = Clock::now() + 50ms;
  std::unique_lock lock(pool_.mutex);
  if (std::exchange(place_kept_, false)) --active_;
  if (!work && pool_.has_threads()) {
    left_.wait_until(lock, deadline, [&] { return !active_ && !has_tasks(); });
  } else if (has_tasks() && active_ < width_) {
    ++active_;
    lock.unlock();
    bool more = true;
    while ((more = run_one()) && Clock::now() < deadline) {
    }
    if (!more) spin_until([&] { return active_.load(std::memory_order_relaxed) == 1; });
    lock.lock();
    if (--active_ == 0) left_.notify_all();
  }
  if (!has_tasks() || active_ >= width_) left_.wait_until(lock, deadline, [&] { return !active_; });
  if (has_tasks() || active_) return false;
  pool_.remove(*this);
  return true;
}

void TaskSet::cancel() {
  stop();
  std::unique_lock lock(pool_.mutex);
  if (std::exchange(place_kept_, false)) --active_;
  left_.wait(lock, [&] { return !active_; });
  pool_.remove(*this);
}

void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t)>& task) {
  std::exception_ptr first;
  std::atomic_flag failed;
  TaskSet set(tasks, threads, [&, has_stopped = job_has_stopped](int64_t i) {
    const int before = std::exchange(threads_for_chunk, 1);
    const auto* const job_before = std::exchange(job_has_stopped, has_stopped);
    try {
      if (!failed.test()) task(i);
    } catch (...) {
      if (!failed.test_and_set()) first = std::current_exception();
    }
    threads_for_chunk = before;
    job_has_stopped = job_before;
  });
  set.offer(true);
  while (!set.wait_briefly()) {
  }
  if (first) std::rethrow_exception(first);
}

}  // namespace h5fast
