// A task's last step: putting what the plan wants of a chunk into the result.
//
// plan/scatter.h does the copying. This shares one large chunk among idle threads, and gathers
// narrow chunks into bands. Fixups follow each copy, while the bytes are in the CPU's cache. Each
// byte of the result belongs to one chunk, so threads need no lock.
#pragma once

#include "base/pool.h"
#include "plan/scatter.h"
#include "run/chunk_cache.h"

namespace h5fast {

struct StoredChunk : ChunkEntry {
  int64_t step;  // its place in the plan
  chunk_cache::Keep keep;
};

// `scatter` copies what one touch wants.
void deliver(const Plan& plan, int64_t step, auto&& scatter) {
  plan.for_each_touch(step, [&](const Touch& touch) {
    const RunGroup& rows = touch.groups[0];
    if (threads_for_chunk == 1 || rows.many) return scatter(touch), fix_up(touch);
    const auto bytes = static_cast<int64_t>(reach_of(touch).bytes_wanted);
    spread(rows.one.count, bytes, [&](int64_t first, int64_t last) {
      Touch some = touch;
      some.groups[0].one = {rows.one.start + first * rows.step, last - first,
                            rows.one.place + first};
      scatter(some);
      fix_up(some);
    });
  });
}

inline void deliver_decoded(const Plan& plan, int64_t step, const uint8_t* chunk) {
  deliver(plan, step, [&](const Touch& touch) { scatter(touch, chunk); });
}

// The decoded chunks of one band stay in the CPU's second-level cache.
constexpr int64_t kBandBytes = 512 * kKiB;
constexpr int64_t kBandLine = 256;

inline Touch only_touch(const Plan& plan, const StoredChunk& chunk) {
  return {plan.part, plan.slabs()[0], chunk.step};
}

inline bool may_have_bands(const Plan& plan, std::span<const StoredChunk> chunks) {
  return chunks.size() > 1 && plan.slabs().size() == 1 &&
         2 * plan.part.layout->chunk_bytes <= kBandBytes &&
         band_line(only_touch(plan, chunks.back()));
}

// How many of the first chunks make one band.
inline size_t band_width(const Plan& plan, std::span<const StoredChunk> chunks) {
  const Touch first = only_touch(plan, chunks[0]);
  const int64_t line = chunks[0].keep ? 0 : band_line(first);
  if (line == 0) return 1;
  const int64_t most = std::min<int64_t>(
      {std::ssize(chunks), kBandLine / line, kBandBytes / first.layout.chunk_bytes});
  int64_t width = 1;
  while (width < most && !chunks[width].keep &&
         continues_band(first, only_touch(plan, chunks[width]), width)) {
    ++width;
  }
  return width;
}

// The decoded chunks lie `spacing` bytes apart.
inline void deliver_band(const Plan& plan, std::span<const StoredChunk> chunks,
                         const uint8_t* decoded, int64_t spacing) {
  scatter_band(only_touch(plan, chunks[0]), decoded, std::ssize(chunks), spacing);
  count(counters.chunks_in_bands, std::ssize(chunks));
  if (plan.part.layout->fixups.empty()) return;
  for (const StoredChunk& chunk : chunks) fix_up(only_touch(plan, chunk));
}

}  // namespace h5fast
