// One call's reads: their plans cut into tasks, their progress, their first error, and cancelling.
//
// A job cuts each plan into *tasks* of about equal cost, which the pool's threads claim in order.
// The first error stops it. Once `wait_briefly` has returned true or thrown that error, or `cancel`
// has returned, no thread writes to the outputs. Several threads may wait or cancel at once.
//
// An *attempt* is one run of the tasks. A forked child has none of its parent's threads, so it
// leaves the parent's attempt untouched and makes its own: running a task twice does no harm.
//
// A *sequel* is a job that needs this one's outputs, as variable-length data needs references
// before heaps. The thread that ends the last task starts it, whether or not anybody waits. Waiting
// and cancelling cover the sequel too, and so on down the chain.
#pragma once

#include <optional>

#include "run/task.h"

namespace h5fast {

class Job {
 public:
  // Called on any thread, once an attempt has filled every output. What it throws is the job's
  // error.
  using Sequel = std::function<std::unique_ptr<Job>()>;

  // Reads that are not of chunks, and which their owner has cut into tasks.
  struct Tasks {
    int64_t count = 0;
    std::function<void(int64_t task, StoragePace&)> run;
    bool are_small = false;  // not worth waking a thread for
    bool storage_is_slow = false;
    bool is_remote = false;  // these two as in ReadHints
    int64_t in_flight = 1;
  };

  // Reads. Indexes and outputs must outlive the job.
  Job(std::vector<Request> requests, int threads, Sequel sequel = {});
  // Decodes every stored chunk, and collects the faults in place of throwing the first.
  Job(const Index& index, int threads);
  Job(Tasks tasks, int threads);
  // Cancels.
  ~Job();

  // `waiter_follows` says that `wait_briefly` comes at once, so a small job need not be shared.
  void start(bool waiter_follows);

  // As `start(true)`, for a read of one part whose chunk table is still being filled. `listed` then
  // says, again and again, how many of the part's first chunks are in it; at last, `kAllListed`.
  static constexpr int64_t kAllListed = INT64_MAX;
  void start_unlisted();
  void listed(int64_t chunks);

  // Works, then waits. Returns false if it is not done after about 50 ms. Throws the first error.
  // In a forked child, an unfinished job starts again.
  bool wait_briefly();

  // Returns once no thread writes to the outputs.
  void cancel();

  // Whether it, or its sequel, reads remote files. Its waiter then runs no task.
  bool is_remote() const { return is_remote_; }

  double progress() const;
  std::vector<Fault> faults() const;

 private:
  struct Attempt;
  // The tasks of one plan.
  struct Division {
    int64_t end_task, chunks_a_task;
    bool shares_short_reads;
  };

  void divide();
  void run(Attempt& attempt, int64_t task) noexcept;
  bool abandon_after_fork();
  std::atomic<bool>& should_start_wide(const Plan& plan) const;

  std::vector<Request> requests_;
  std::vector<Plan> plans_;
  std::vector<Division> divisions_;
  const int threads_;
  const bool collects_ = false;
  const Sequel make_sequel_;
  const std::function<void(int64_t, StoragePace&)> run_given_;
  int64_t tasks_ = 0;
  int widest_ = 0;                       // threads for slow storage
  std::optional<int64_t> tasks_listed_;  // none if all are
  bool starts_wide_ = false, is_small_ = false, is_remote_ = false;
  bool is_small_if_cached_ = false, is_stream_ = false;
  chunk_cache::Policy caching_;
  std::atomic<bool> finished_{false}, cancelled_{false};
  std::unique_ptr<Attempt> attempt_;
};

}  // namespace h5fast
