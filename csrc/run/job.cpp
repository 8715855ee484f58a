#include "run/job.h"

#include "base/pool.h"
#include "storage/byte_source.h"
#include "storage/climb.h"

namespace h5fast {
namespace {

// Work is estimated in decoded bytes, at about a nanosecond each.
constexpr double kWorthSharing = 64 * kKiB;
constexpr double kSmallestTask = 64 * kKiB;
constexpr double kLargestTask = 2 * kMiB;
constexpr double kCostOfARead = 2 * kKiB;

// One thread finds so many cached chunks sooner than others would wake.
constexpr int64_t kMostChunksOfARow = 64;

// On slow storage: the memory that the threads with reads in flight may hold.
constexpr int64_t kInFlightBytes = 36 * kMiB;
constexpr int64_t kRemoteInFlightBytes = 192 * kMiB;
// A shorter one would be over before it had tried a few widths: see climb.h.
constexpr double kShortestStream = 128 * kMiB;
// A remote task orders all its chunks at once, and each order costs Python's time.
constexpr double kSmallestRemoteTask = 512 * kKiB;

bool is_filtered(const Plan& plan) { return !plan.part.layout->pipeline.skips_all(0); }

double cost_of(const Plan& plan) {
  const double chunks = static_cast<double>(plan.size());
  const double all = chunks * static_cast<double>(plan.part.layout->chunk_bytes);
  if (is_filtered(plan) || plan.slabs().empty()) return all + chunks * 256;
  double reads = 0;
  for (const Slab& slab : plan.slabs()) reads += static_cast<double>(slab.axes[0].positions());
  return std::min(all, plan.bytes_wanted() + reads * kCostOfARead);
}

// Whether it reads all of a run of chunks, which most files hold in their order.
bool has_no_gaps(const Plan& plan) {
  return cost_of(plan) >=
         plan.part.layout->chunk_bytes * (plan.chunk(plan.size() - 1) - plan.chunk(0) * 1.0);
}

bool is_short_reads(const Plan& plan) {
  return !is_filtered(plan) && !plan.slabs().empty() && cost_of(plan) > 2 * plan.bytes_wanted() &&
         !has_no_gaps(plan);
}

// Chunks that share rows share the result's pages, which one thread should touch first.
int64_t chunks_in_a_row(const Plan& plan) {
  return plan.slabs().size() == 1 ? plan.size() / plan.slabs()[0].axes[0].groups() : 1;
}

}  // namespace

// All that threads change, which a forked child cannot trust.
struct Job::Attempt {
  explicit Attempt(Job& job)
      : pace(job.threads_,
             [this, &job] {
               if (job.is_stream_ && !job.starts_wide_) return climb.start();
               if (!job.is_small_) tasks.set_width(job.widest_);
             }),
        climb(std::ranges::any_of(job.plans_, is_filtered) ? job.threads_ : 1, job.widest_,
              [this](int width) { tasks.set_width(width); }),
        context{job.caching_, pace, nullptr},
        tasks_left(job.tasks_),
        tasks(job.tasks_, job.threads_, [this, &job](int64_t task) { job.run(*this, task); }) {}

  StoragePace pace;
  Climb climb;
  TaskContext context;
  std::atomic<int64_t> tasks_left;  // a task that fails is never taken off
  bool waiter_follows = false;
  std::atomic<bool> has_missed{false}, has_stopped{false};
  std::unique_ptr<Job> sequel;
  std::atomic<bool> has_sequel{false};  // for threads that ask while tasks run
  std::mutex mutex;
  std::exception_ptr error;
  std::vector<Fault> faults;
  TaskSet tasks;  // last, so that its tasks end before the rest does
};

Job::Job(std::vector<Request> requests, int threads, Sequel sequel)
    : requests_(std::move(requests)), threads_(threads), make_sequel_(std::move(sequel)) {
  for (Request& request : requests_) request.normalise();
  plans_ = partition(requests_);
  caching_ = chunk_cache::Policy::of(requests_, plans_);
  divide();
}

Job::Job(const Index& index, int threads)
    : plans_(every_chunk(index)), threads_(threads), collects_(true) {
  divide();
}

Job::Job(Tasks tasks, int threads)
    : threads_(threads), run_given_(std::move(tasks.run)), tasks_(tasks.count) {
  widest_ = static_cast<int>(std::clamp<int64_t>(tasks.in_flight, threads, TaskSet::kMostThreads));
  is_remote_ = tasks.is_remote;
  starts_wide_ = tasks.storage_is_slow || is_remote_;
  is_small_ = (tasks_ <= 1 && !is_remote_) || (tasks.are_small && !starts_wide_);
}

Job::~Job() { cancel(); }

void Job::divide() {
  require(threads_ >= 1 && threads_ <= TaskSet::kMostThreads, "threads must be from 1 to 1024");
  double cost = 0, streamed = 0;
  int64_t largest = 256 * kKiB, in_flight = 0;
  for (const Plan& plan : plans_) {
    cost += cost_of(plan);
    if (has_no_gaps(plan)) streamed += cost_of(plan);
    is_remote_ |= plan.part.index->files->hints.is_remote;
    in_flight = std::max(in_flight, plan.part.index->files->hints.in_flight);
    if (is_filtered(plan)) largest = std::max(largest, plan.part.layout->chunk_bytes);
  }
  is_stream_ = !is_remote_ && streamed >= std::max(kShortestStream, cost / 2);
  for (const Plan& plan : plans_) starts_wide_ |= should_start_wide(plan) || is_remote_;
  const int64_t room = is_remote_ ? kRemoteInFlightBytes : kInFlightBytes;
  widest_ =
      static_cast<int>(std::max<int64_t>(threads_, std::min(in_flight, room / (3 * largest))));

  // Many tasks for each thread even out the end; on slow storage each read wants its own thread.
  double task_cost = starts_wide_ ? std::min(cost / widest_, kLargestTask)
                                  : std::clamp(cost / (32 * threads_), kSmallestTask, kLargestTask);
  // A task that found no thread would order its chunks a round trip later, behind other jobs.
  if (is_remote_) task_cost = std::clamp(2 * task_cost, kSmallestRemoteTask, kLargestTask);
  divisions_.reserve(plans_.size());
  for (const Plan& plan : plans_) {
    const double chunk_cost = cost_of(plan) / static_cast<double>(plan.size());
    int64_t each = std::max<int64_t>(1, static_cast<int64_t>(task_cost / chunk_cost));
    const int64_t row = chunks_in_a_row(plan);
    if (each >= row) {
      each -= each % row;
    } else if (static_cast<double>(row) * chunk_cost <= std::min(4 * kLargestTask, 4 * task_cost)) {
      each = row;
    }
    tasks_ += ceil_div(plan.size(), each);
    divisions_.push_back(
        {tasks_, each, threads_ > 1 && each < plan.size() && is_short_reads(plan)});
  }
  // Even with nothing to read, a task must start the sequel.
  if (make_sequel_ && !tasks_) tasks_ = 1;
  is_small_ =
      (tasks_ <= 1 && !is_remote_) || (cost < kWorthSharing && plans_.size() < 8 && !starts_wide_);
  is_small_if_cached_ = !is_small_ && !starts_wide_ && plans_.size() == 1 &&
                        is_filtered(plans_[0]) && plans_[0].size() <= kMostChunksOfARow &&
                        plans_[0].bytes_wanted() < kWorthSharing;
  count(counters.jobs, 1);
}

std::atomic<bool>& Job::should_start_wide(const Plan& plan) const {
  Files& files = *plan.part.index->files;
  return is_stream_ ? files.streams_gain : files.slow;
}

void Job::start(bool waiter_follows) {
  attempt_ = std::make_unique<Attempt>(*this);
  Attempt& attempt = *attempt_;
  attempt.waiter_follows = waiter_follows;
  if (collects_) {
    attempt.context.collect = [&attempt](Fault&& fault) {
      const std::lock_guard lock(attempt.mutex);
      attempt.faults.push_back(std::move(fault));
    };
  }
  if (tasks_listed_) attempt.tasks.allow(*tasks_listed_);
  if (waiter_follows && is_small_) return;
  if (waiter_follows && is_small_if_cached_ && !tasks_listed_) {
    attempt.context.before_decoding = [&attempt] {
      if (!attempt.has_missed.exchange(true)) attempt.tasks.offer(false);
    };
    return;
  }
  if (starts_wide_) attempt.pace.start_wide();
  attempt.tasks.offer(waiter_follows && !is_remote_);
  if (starts_wide_) attempt.tasks.set_width(widest_);
}

void Job::start_unlisted() {
  require(plans_.size() == 1, "only one part can be read while it is listed");
  tasks_listed_ = 0;
  start(true);
}

void Job::listed(int64_t chunks) {
  const Plan& plan = plans_[0];
  const int64_t tasks = divisions_[0].end_task, chunks_a_task = divisions_[0].chunks_a_task;
  int64_t& ready = tasks_listed_.value();
  while (ready < tasks &&
         plan.chunk(std::min((ready + 1) * chunks_a_task, plan.size()) - 1) < chunks) {
    ++ready;
  }
  attempt_->tasks.allow(ready);
  if (!is_small_) attempt_->tasks.offer(false);
  if (chunks == kAllListed) tasks_listed_.reset();
}

void Job::run(Attempt& attempt, int64_t task) noexcept {
  const auto start = std::chrono::steady_clock::now();
  threads_for_chunk = tasks_ < threads_ ? threads_ : 1;
  job_has_stopped = &attempt.has_stopped;
  try {
    const auto found = std::ranges::upper_bound(divisions_, task, {}, &Division::end_task);
    if (found != divisions_.end()) {
      const Plan& plan = plans_[found - divisions_.begin()];
      const int64_t first_task = found == divisions_.begin() ? 0 : found[-1].end_task;
      const int64_t first = (task - first_task) * found->chunks_a_task;
      run_task(plan, first, std::min(first + found->chunks_a_task, plan.size()),
               found->shares_short_reads, attempt.context);
      if (is_stream_ && !starts_wide_ && attempt.pace.waited()) {
        attempt.climb.count_task(tasks_ - task);
      }
    }
    if (run_given_) run_given_(task, attempt.pace);
    if (make_sequel_ && --attempt.tasks_left == 0) {
      attempt.sequel = make_sequel_();
      attempt.sequel->start(attempt.waiter_follows);
      attempt.has_sequel = true;
    }
  } catch (...) {
    const std::lock_guard lock(attempt.mutex);
    if (!attempt.error) attempt.error = std::current_exception();
    attempt.tasks.stop();
    attempt.has_stopped = true;
  }
  threads_for_chunk = 1;
  job_has_stopped = nullptr;
  count(counters.task_nanoseconds, (std::chrono::steady_clock::now() - start).count());
}

bool Job::abandon_after_fork() {
  if (!attempt_ || !attempt_->tasks.abandoned()) return false;
  static_cast<void>(attempt_.release());
  return true;
}

bool Job::wait_briefly() {
  if (finished_) return true;
  require(!cancelled_, "the job was cancelled");
  require(!tasks_listed_, "the job's chunks were not all listed");
  if (abandon_after_fork()) start(true);
  if (!attempt_->tasks.wait_briefly(!is_remote_)) return false;
  if (attempt_->error) std::rethrow_exception(attempt_->error);
  require(!cancelled_, "the job was cancelled");
  if (attempt_->sequel && !attempt_->sequel->wait_briefly()) return false;
  const bool waited =
      attempt_->pace.waited() || (attempt_->sequel && attempt_->sequel->attempt_->pace.waited());
  const bool wide_paid = waited && (!is_stream_ || starts_wide_ || attempt_->climb.has_gained());
  if (wide_paid != starts_wide_) {
    for (const Plan& plan : plans_) should_start_wide(plan) = wide_paid;
  }
  return finished_ = true;
}

void Job::cancel() {
  cancelled_ = true;
  if (abandon_after_fork() || !attempt_ || finished_) return;
  attempt_->has_stopped = true;
  attempt_->tasks.cancel();
  if (attempt_->sequel) attempt_->sequel->cancel();
}

double Job::progress() const {
  if (finished_ || !tasks_ || !attempt_) return 1;
  const double own =
      static_cast<double>(attempt_->tasks.tasks_done()) / static_cast<double>(tasks_);
  if (!make_sequel_) return own;
  return (own + (attempt_->has_sequel ? attempt_->sequel->progress() : 0)) / 2;
}

std::vector<Fault> Job::faults() const {
  require(finished_ && attempt_, "the job has not finished");
  return attempt_->faults;
}

}  // namespace h5fast
