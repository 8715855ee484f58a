// The process's threads, and the sets of tasks that they share.
//
// A *task* is a number, and a *task set* is a function to call with each. A set's *width* is how
// many threads may run its tasks at once: the number that its caller asked for, or more once it is
// *widened* for tasks that mostly wait. Each task runs once at most, and they start in order.
//
// Tasks are claimed from an atomic counter, so the pool's lock is taken only when a thread joins or
// leaves a set. The thread that waits for a set works on it too: a set finishes even if no
// thread could be started, and a small one never wakes the pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>

#include "base/counters.h"

namespace h5fast {

class Pool;

class TaskSet {
 public:
  static constexpr int kMostThreads = 1024;

  // At most `threads` run tasks at once, the waiting one included. `run` must not throw.
  TaskSet(int64_t tasks, int threads, std::function<void(int64_t)> run);
  // Cancels.
  ~TaskSet();

  // Lets pool threads take tasks. `waiter_follows` keeps a place for a `wait` that comes at once.
  // Call it again when more tasks are allowed.
  void offer(bool waiter_follows);

  // Only the first `tasks` may start, until more are allowed.
  void allow(int64_t tasks) { allowed_.store(tasks, std::memory_order_release); }

  // Lets up to `width` threads in, for tasks that mostly wait. If that is fewer than before, the
  // others leave as their tasks end.
  void set_width(int width);

  // Works, then waits. Returns false if it is not done after about 50 ms. Where a task can take far
  // longer, the caller should not `work`; it then does so only if the pool has no thread.
  bool wait_briefly(bool work = true);

  // No more tasks start.
  void stop() { next_.store(tasks_, std::memory_order_relaxed); }

  // Stops, and returns once no task runs.
  void cancel();

  int64_t tasks_done() const { return done_.load(std::memory_order_relaxed); }

  // Whether it was made before a fork. It must then be neither used nor destroyed.
  bool abandoned() const;

 private:
  friend class Pool;

  bool has_tasks() const { return next_.load(std::memory_order_relaxed) < allowed_; }
  bool run_one();

  Pool& pool_;
  const int64_t tasks_;
  const int threads_;
  const std::function<void(int64_t)> run_;
  std::atomic<int64_t> allowed_{tasks_};
  std::atomic<int64_t> next_{0};
  std::atomic<int64_t> done_{0};

  // Changed under the pool's lock.
  std::atomic<int> active_{0};
  std::atomic<int> width_;
  bool place_kept_ = false, was_widened_ = false;
  std::condition_variable left_;
};

// Runs `task(i)` for each i below `tasks`, and rethrows the first exception.
void parallel_for(int64_t tasks, int threads, const std::function<void(int64_t)>& task);

// How many threads the task on this thread may use for one large chunk. A job raises it when it has
// fewer chunks than threads.
inline thread_local int threads_for_chunk = 1;

// Set once the job of the task on this thread has failed or was cancelled. Long waits look at it.
inline thread_local const std::atomic<bool>* job_has_stopped = nullptr;

// Calls `work(first, last)` on ranges that cover `count` items, which make `bytes` in all. They are
// shared with idle threads if that pays.
void spread(int64_t count, int64_t bytes, auto&& work) {
  constexpr int64_t kWorthAThread = 512 * 1024;
  const int threads = threads_for_chunk;
  const int64_t shares = std::min({count, bytes / kWorthAThread, int64_t{2} * threads});
  if (threads == 1 || shares < 2) return work(0, count);
  h5fast::count(counters.chunks_shared, 1);
  parallel_for(shares, threads,
               [&](int64_t i) { work(count * i / shares, count * (i + 1) / shares); });
}

}  // namespace h5fast
