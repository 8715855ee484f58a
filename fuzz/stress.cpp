// Many threads at the pool, jobs and the cache at once, for ThreadSanitizer. Usage: stress SECONDS
#include <chrono>
#include <random>
#include <thread>

#include "base/counters.h"
#include "base/pool.h"
#include "run/cached_rows.h"
#include "run/job.h"
#include "sample.h"

namespace h5fast::fuzz {
namespace {

using Random = std::mt19937;
constexpr int kCallers = 6;

struct Subject {
  Subject(int64_t rows, int64_t columns, const Point& chunk, const std::vector<Filter>& filters,
          bool is_remote = false)
      : sample({columns}, 4) {
    Layout layout;
    layout.contiguous = chunk.empty();
    layout.chunk = chunk;
    Choices nothing_odd({});
    for (int part = 0; part < 2; ++part) sample.add_part(rows / 2, layout, filters, nothing_odd);
    index = sample.open();
    if (is_remote) index = sample.open_remote();
  }

  Sample sample;
  std::unique_ptr<Index> index;
};

// A read of some consecutive rows.
struct Rows {
  Rows(const Subject& subject, Random& random, int parts = 2, Job::Sequel sequel = {})
      : sample(subject.sample) {
    const int64_t rows = sample.shape[0] / 2 * parts, columns = sample.shape[1];
    const int64_t count = 1 + random() % (random() % 2 ? rows : 4);
    first = random() % (rows - count + 1);
    out.resize(count * sample.row_bytes());
    const Axis down{true, first, count, 1, {}, count, sample.row_bytes()};
    const Axis across{true, 0, columns, 1, {}, columns, 4};
    const Request request{subject.index.get(), {down, across}, out.data(), 0, 4};
    job = std::make_unique<Job>(std::vector{request}, 1 + random() % 5, std::move(sequel));
  }

  // Whether it was neither cancelled nor failed by an injected error.
  bool wait() {
    try {
      while (!job->wait_briefly()) job->progress();
    } catch (const Fault& fault) {
      expect(fault.error_number == EIO, fault.what());
      return false;
    } catch (const std::invalid_argument&) {
      expect(may_be_cancelled, "only a cancelled job says so");
      return false;
    }
    expect_values();
    return true;
  }

  void expect_values() const {
    expect(same(out, Bytes(sample.values).subspan(first * sample.row_bytes(), out.size())),
           "the values are right");
  }

  // A thread that still wrote to the output would race with this.
  void scribble() { std::memset(out.data(), 0, out.size()); }

  const Sample& sample;
  int64_t first;
  bool may_be_cancelled = false;
  std::vector<uint8_t> out;
  std::unique_ptr<Job> job;
};

using Scenario = bool (*)(const Subject&, Random&);

bool read_at_once(const Subject& subject, Random& random) {
  Rows rows(subject, random);
  rows.job->start(true);
  return rows.wait();
}

bool prefetch_and_drop(const Subject& subject, Random& random) {
  Rows first(subject, random), second(subject, random), dropped(subject, random);
  for (Rows* rows : {&first, &second, &dropped}) rows->job->start(false);
  const bool finished = second.wait() && first.wait();
  dropped.job.reset();
  dropped.scribble();
  return finished;
}

bool wait_together(const Subject& subject, Random& random) {
  Rows rows(subject, random);
  rows.job->start(false);
  const std::jthread others[] = {std::jthread([&] { rows.wait(); }),
                                 std::jthread([&] { rows.wait(); })};
  return rows.wait();
}

bool cancel_a_waiter(const Subject& subject, Random& random) {
  Rows rows(subject, random);
  rows.may_be_cancelled = true;
  rows.job->start(false);
  bool finished = false;
  std::thread waiter([&] { finished = rows.wait(); });
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
  rows.job->cancel();
  waiter.join();
  rows.scribble();
  return !finished;
}

bool read_as_listed(const Subject& subject, Random& random) {
  Rows rows(subject, random, 1);
  rows.job->start_unlisted();
  for (int64_t chunks = 0; chunks < 64; chunks += random() % 20) {
    rows.job->listed(chunks);
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 100));
  }
  rows.job->listed(Job::kAllListed);
  return rows.wait();
}

// The sequel sees the first job's values, and stops when that job is dropped.
bool start_a_sequel(const Subject& subject, Random& random) {
  Rows second(subject, random);
  Rows first(subject, random, 2, [&] {
    first.expect_values();
    return std::move(second.job);
  });
  first.job->start(false);
  const bool finished = random() % 2 && first.wait();
  if (finished) second.expect_values();
  std::this_thread::sleep_for(std::chrono::microseconds(random() % 500));
  first.job.reset();
  second.scribble();
  return finished;
}

// Unless it meets an injected error.
bool finishes(Job& job) {
  try {
    while (!job.wait_briefly()) {
    }
  } catch (const Fault& fault) {
    expect(fault.error_number == EIO, fault.what());
    return false;
  }
  return true;
}

bool check_every_chunk(const Subject& subject, Random& random) {
  Job job(*subject.index, 1 + random() % 4);
  job.start(false);
  if (!finishes(job)) return false;
  for (const Fault& fault : job.faults()) expect(fault.error_number == EIO, fault.what());
  return true;
}

// A few rows, again and again: the arena goes stale, and is emptied under the other threads.
bool dwell_on_a_batch(const Subject& subject, Random& random) {
  const Sample& sample = subject.sample;
  const int64_t count = 1 + random() % 6, size = sample.row_bytes();
  Axis down{false, 0, count, 1, {}, count, size};
  std::vector<uint8_t> expected, out(count * size);
  for (int64_t place = 0; place < count; ++place) {
    const int64_t row = random() % (sample.shape[0] / 2);
    down.runs.push_back({row, 1, place});
    expected.insert(expected.end(), &sample.values[row * size], &sample.values[(row + 1) * size]);
  }
  const Axis across{true, 0, sample.shape[1], 1, {}, sample.shape[1], 4};
  bool was_cached = false;
  for (int time = 0; time < 8; ++time) {
    std::ranges::fill(out, 0);
    if (copy_cached_rows(*subject.index, down.runs, false, out.data())) {
      was_cached = true;
    } else {
      Job job({{subject.index.get(), {down, across}, out.data(), 0, 4}}, 1 + random() % 3);
      job.start(true);
      if (!finishes(job)) return false;
    }
    expect(same(out, expected), "the batch is right");
  }
  return was_cached;
}

constexpr Scenario kScenarios[] = {read_at_once,    prefetch_and_drop, wait_together,
                                   cancel_a_waiter, check_every_chunk, read_as_listed,
                                   start_a_sequel,  dwell_on_a_batch};

// Storage turns slow, which widens jobs, or faulty; the cache shrinks; descriptors close.
void change_the_weather(int step, std::span<const Subject> subjects) {
  injected.delay_us = step % 4 == 1 ? 400 : 0;
  injected.most_bytes = step % 5 == 2 ? 4000 : 0;
  injected.error_every = 50;
  injected.error_number = step % 7 == 3 ? EIO : step % 7 == 5 ? EINTR : 0;
  if (step % 5 == 0) chunk_cache::set_limit(step % 3 ? 256 * kKiB : 32 * kMiB, step % 2);
  Files& files = *subjects[step % subjects.size()].index->files;
  if (!files.hints.is_remote) static_cast<LocalFiles&>(files).close();
}

// As Python does, in halves. Some orders come late, so that their tasks have withdrawn them.
void fill_orders(std::stop_token stop) {
  for (Random random; !stop.stop_requested();) {
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 300 ? 200 : 70'000));
    for (const auto& order : mailbox::take()) {
      if (random() % 200 == 0) order->fail(EIO, "as told");
      const Bytes stored = reinterpret_cast<const Sample*>(order->owner)->stored();
      for (size_t i = 0; i < order->extents.size(); ++i) {
        const auto [offset, size, _] = order->extents[i];
        order->fill(i, offset + size / 2, stored.subspan(offset + size / 2, size - size / 2));
        order->fill(i, offset, stored.subspan(offset, size / 2));
      }
    }
  }
}

void run(double seconds) {
  const Filter shuffle{&kShuffle, {4}}, lz4{&kLz4, {}}, deflate{&kDeflate, {1}};
  const Subject subjects[] = {{512, 256, {8, 256}, {shuffle, deflate, {&kFletcher32, {}}}},
                              {256, 256, {64, 4}, {lz4}},
                              {512, 256, {16, 100}, {}},
                              {1024, 1024, {}, {}},
                              {1024, 256, {16, 256}, {lz4}, true},
                              {1024, 512, {16, 100}, {}, true}};
  const std::jthread server(fill_orders);
  std::atomic<bool> stop{false};
  std::atomic<int64_t> successes[std::size(kScenarios)] = {};
  std::vector<std::thread> callers;
  for (int seed = 0; seed < kCallers; ++seed) {
    callers.emplace_back([&, seed] {
      for (Random random(seed); !stop;) {
        const size_t which = random() % std::size(kScenarios);
        successes[which] += kScenarios[which](subjects[random() % std::size(subjects)], random);
      }
    });
  }
  // On a busy machine it goes on until it has seen each thing happen.
  const auto seen_all = [&] {
    return !std::count(std::begin(successes), std::end(successes), 0) && counters.cache_hits > 0 &&
           counters.cache_renewals > 0;
  };
  for (int step = 0; step < 10 * seconds || !seen_all(); ++step) {
    expect(step < 10 * seconds + 3000, "each scenario succeeds, and the cache is used");
    change_the_weather(step, subjects);
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
  }
  stop = true;
  for (std::thread& caller : callers) caller.join();
  std::printf("stress: %ld jobs, %ld cache hits, %ld renewals, %ld cancelled while waited for\n",
              counters.jobs.load(), counters.cache_hits.load(), counters.cache_renewals.load(),
              successes[3].load());
}

}  // namespace
}  // namespace h5fast::fuzz

int main(int count, char** arguments) {
  h5fast::fuzz::expect(count == 2, "the one argument is the number of seconds");
  h5fast::fuzz::run(std::atof(arguments[1]));
}
