// Noticing that a job's threads mostly wait for storage, as on a cloud disk or a cold file.
//
// The job then lets in many more threads, so that many reads are in flight. They take turns at
// decoding, which keeps the job to the number of cores that it was given.
//
// A read is *slow* if it takes far longer than a copy from the page cache. After one, storage is a
// *suspect*; the job has *waited* if the next read is slow too and its thread slept. A job is
// *wide* from then on, or from its start if the last job on its files waited. For a stream,
// climb.h decides how wide.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>

#include "base/system.h"

namespace h5fast {

class StoragePace {
 public:
  // `widen` is called once, by the first thread that has to wait.
  StoragePace(int threads, std::function<void()> widen)
      : free_turns_(threads), widen_(std::move(widen)) {}

  // Whether any read had to wait.
  bool waited() const { return waited_.load(std::memory_order_relaxed); }

  void start_wide() { suspect_ = wide_ = true; }

  // Runs `read`, which fetches `bytes` in `calls` reads.
  void time(uint64_t calls, uint64_t bytes, auto&& read) {
    using Clock = std::chrono::steady_clock;
    if (waited()) return read();
    // A slow read may only have lost its core. Whether it slept takes two system calls to learn,
    // so that is asked only once a read has been slow.
    const bool asks = suspect_.load(std::memory_order_relaxed);
    const long sleeps_before = asks ? times_slept() : 0;
    const auto start = Clock::now();
    read();
    // Far more than a copy from the page cache takes.
    const std::chrono::nanoseconds allowance(100'000 + 5'000 * calls + bytes / 2);
    const bool slow = Clock::now() - start > allowance;
    if (slow != asks && !wide_) suspect_.store(slow, std::memory_order_relaxed);
    if (slow && asks && times_slept() > sleeps_before && !waited_.exchange(true)) {
      wide_ = true;
      widen_();
    }
  }

  // Held while decoding.
  class Turn {
   public:
    explicit Turn(StoragePace& pace) : pace_(pace.wide_ ? &pace : nullptr) {
      if (!pace_) return;
      std::unique_lock lock(pace_->mutex_);
      pace_->turn_free_.wait(lock, [&] { return pace_->free_turns_ > 0; });
      --pace_->free_turns_;
    }
    Turn(const Turn&) = delete;
    ~Turn() {
      if (!pace_) return;
      const std::lock_guard lock(pace_->mutex_);
      ++pace_->free_turns_;
      pace_->turn_free_.notify_one();
    }

   private:
    StoragePace* pace_;
  };

 private:
  std::atomic<bool> suspect_{false}, waited_{false}, wide_{false};
  std::mutex mutex_;
  std::condition_variable turn_free_;
  int free_turns_;
  const std::function<void()> widen_;
};

}  // namespace h5fast
