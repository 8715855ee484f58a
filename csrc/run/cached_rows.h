// Answering for whole rows without a job.
//
// A loop over rows, or a batch of short ones, often finds all its chunks in the cache, and planning
// a job would cost several times as much as the copies. The files are checked as a task would check
// them. Nothing here reports a Fault: if anything is amiss, the rows are left to a job, which does.
#pragma once

#include <algorithm>

#include "base/counters.h"
#include "base/errors.h"
#include "run/chunk_cache.h"
#include "storage/byte_source.h"

namespace h5fast {

// Whether each row of the part is one stretch of one chunk.
inline bool has_whole_rows(const Part& part) {
  const auto& shape = part.index->shape;
  return part.layout->native &&
         std::equal(shape.begin() + 1, shape.end(), part.layout->chunk.begin() + 1);
}

// Finds the cached rows of one part.
class CachedRows {
 public:
  CachedRows(const Part& part, uint64_t version) : part_(part), version_(version) {}

  // Each returns false unless it has every row.
  bool copy(int64_t row, uint8_t* out) {
    row -= part_.first_row;
    const chunk_cache::Chunk chunk = find(row / chunk_rows_);
    if (chunk) std::memcpy(out, chunk.get() + row % chunk_rows_ * row_bytes_, row_bytes_);
    return chunk != nullptr;
  }

  bool copy(std::span<const Run> rows, uint8_t* out) {
    // The chunks that were found, each at its number modulo the size.
    std::vector<std::pair<int64_t, const uint8_t*>> known;
    std::vector<chunk_cache::Chunk> held;
    std::vector<const uint8_t*> from;
    for (const Run& run : rows) {
      const int64_t row = run.start - part_.first_row;
      if (row < 0 || row >= part_.rows) return false;
      const int64_t number = row / chunk_rows_;
      if (known.empty()) {
        if (!held.emplace_back(find(number))) return false;
        known.resize(std::bit_ceil(std::min<size_t>(part_.grid(0), rows.size())), {-1, nullptr});
        known[number & (known.size() - 1)] = {number, held.back().get()};
        from.reserve(rows.size());
      }
      auto& [known_number, chunk] = known[number & (known.size() - 1)];
      if (known_number != number) {
        if (!(chunk = held.emplace_back(find(number)).get())) return false;
        known_number = number;
      }
      from.push_back(chunk + (row - number * chunk_rows_) * row_bytes_);
    }
    // Random rows miss the CPU's caches, so those to come are asked for early.
    constexpr size_t kRowsAhead = 8;
    const int64_t early_bytes = std::min<int64_t>(row_bytes_, 512);
    for (size_t i = 0; i < from.size(); ++i) {
      const uint8_t* const ahead = from[std::min(i + kRowsAhead, from.size() - 1)];
      for (int64_t at = 0; at < early_bytes; at += 64) __builtin_prefetch(ahead + at);
      std::memcpy(out + i * row_bytes_, from[i], row_bytes_);
    }
    return true;
  }

  int64_t hits = 0;

 private:
  chunk_cache::Chunk find(int64_t number) {
    ChunkEntry entry;
    if (!part_.find(number, entry)) return nullptr;
    ++hits;
    return visit_.find(chunk_cache::key_of(part_, entry, version_));
  }

  const Part& part_;
  const uint64_t version_;
  const int64_t chunk_rows_ = part_.layout->chunk[0], row_bytes_ = part_.layout->stride[0];
  chunk_cache::Visit visit_;
};

// Copies the rows to `out` and returns true, if they are all cached, lie in one part and need no
// fixup. Each run is one row of the array, and they go to `out` in their order.
inline bool copy_cached_rows(const Index& index, std::span<const Run> rows, bool native_order,
                             uint8_t* out) try {
  const Part part = index.part_with_row(rows[0].start);
  const auto applies = [&](const Fixup& f) { return native_order || f.kind != Fixup::kSwapBytes; };
  if (!has_whole_rows(part) || std::ranges::any_of(part.layout->fixups, applies)) return false;
  if (part.origin != part.file) index.files->open(part.origin)->version();
  const auto source = index.files->open(part.file);
  const uint64_t version = source->last_version();
  CachedRows cached(part, version);
  const bool has_all = rows.size() == 1 ? cached.copy(rows[0].start, out) : cached.copy(rows, out);
  if (!has_all || source->version() != version) return false;
  count(counters.cache_hits, cached.hits);
  return true;
} catch (const Fault&) {
  return false;
}

}  // namespace h5fast
