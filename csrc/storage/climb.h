// Finding out how many reads should be in flight for a *stream*: a long run of consecutive bytes.
//
// Scattered reads always gain by waiting side by side. A stream gains only where the kernel's
// readahead cannot keep storage busy. On other disks, even a second reader upsets that readahead
// and halves the speed. So a stream that waits goes through *steps*, from narrow to wide, each of
// which times a few tasks for every thread. The best is kept after the widest step, after one that
// is clearly slower, or once too little is left to repay a step that fails.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <mutex>

namespace h5fast {

class Climb {
 public:
  Climb(int narrowest, int widest, std::function<void(int)> set_width)
      : narrowest_(narrowest), widest_(widest), set_width_(std::move(set_width)) {}

  void start() { set_width_(narrowest_); }

  // Called as each task ends, once the job has waited. Tasks are taken to be of one size.
  void count_task(int64_t tasks_left) {
    using namespace std::chrono_literals;
    const std::lock_guard lock(mutex_);
    if (has_ended_) return;
    const Clock::time_point now = Clock::now();
    if (tasks_++ == 0) start_ = now;
    // Readahead comes in bursts, which a shorter step could fall between.
    if (tasks_ <= 2 * width_ || now - start_ < 10ms) return;
    const double rate = (tasks_ - 1.0) / (now - start_).count();
    const bool is_nearly_done = tasks_left < rate * Clock::duration(300ms).count();
    // The first step then goes on, in case only the start of the stream was cached.
    if (width_ == narrowest_ && is_nearly_done) return;
    if (width_ == narrowest_) first_rate_ = rate;
    if (rate > best_rate_) best_rate_ = rate, best_width_ = width_;
    was_too_wide_ = rate < kClearlySlower * best_rate_;
    has_ended_ = width_ == widest_ || was_too_wide_ || is_nearly_done;
    width_ = has_ended_ ? best_width_ : std::min(kWidening * width_, widest_);
    tasks_ = 0;
    set_width_(width_);
  }

  // Whether storage gained so much that later streams need not try again.
  bool has_gained() {
    const std::lock_guard lock(mutex_);
    return !was_too_wide_ && best_rate_ > 2 * first_rate_;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr int kWidening = 4;
  static constexpr double kClearlySlower = 0.8;

  const int narrowest_, widest_;
  const std::function<void(int)> set_width_;
  std::mutex mutex_;
  int width_ = narrowest_, best_width_ = narrowest_;
  double first_rate_ = 0, best_rate_ = 0;
  int64_t tasks_ = 0;
  Clock::time_point start_;
  bool was_too_wide_ = false, has_ended_ = false;
};

}  // namespace h5fast
