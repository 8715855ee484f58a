// Running totals of the work done, by which tests and benchmarks see what a read cost and which
// fast paths it took. Python gets them by name from `_core.counters()`.
//
// All threads share a counter's cache line, so hot code adds up its own total and counts that once.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace h5fast {

struct Counter : std::atomic<int64_t> {
  explicit Counter(const char* name) : atomic(0), name(name) { all.push_back(this); }
  const char* const name;
  static inline std::vector<const Counter*> all;
};

inline struct Counters {
  Counter jobs{"jobs"};
  Counter jobs_widened{"jobs_widened"};    // that had more threads, for slow storage
  Counter jobs_narrowed{"jobs_narrowed"};  // that gave threads back, having been faster without
  Counter tasks_on_own_descriptor{"tasks_on_own_descriptor"};  // that of their CPU
  Counter offers{"offers"};            // times that tasks were offered to the pool
  Counter plain_reads{"plain_reads"};  // jobs whose selections Python did not parse
  Counter chunks_decoded{"chunks_decoded"};
  Counter bytes_decoded{"bytes_decoded"};
  Counter bytes_read{"bytes_read"};
  Counter collections_read{"collections_read"};  // of the heap of variable-length values
  Counter reads_overlapped{
      "reads_overlapped"};  // that storage worked on while others were asked for
  Counter lines_read_as_one{"lines_read_as_one"};  // of raw chunks, too dense to list
  Counter cache_hits{"cache_hits"};
  Counter chunks_kept{"chunks_kept"};            // in the cache's arena
  Counter cache_renewals{"cache_renewals"};      // times that the arena was emptied for being stale
  Counter streams_in_lanes{"streams_in_lanes"};  // deflate streams that libdeflate did not see
  Counter wide_rounds{"wide_rounds"};            // of deflate's lanes, with AVX-512
  Counter chunks_in_bands{"chunks_in_bands"};
  Counter chunks_unshuffled_in_place{"chunks_unshuffled_in_place"};
  Counter chunks_decoded_into_place{"chunks_decoded_into_place"};
  Counter chunks_shared{"chunks_shared"};        // times that threads shared the work on one chunk
  Counter task_nanoseconds{"task_nanoseconds"};  // time in work that threads can share
} counters;

inline void count(Counter& counter, int64_t amount) {
  if (amount) counter.fetch_add(amount, std::memory_order_relaxed);
}

}  // namespace h5fast
