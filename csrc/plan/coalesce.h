// Merging neighbouring byte ranges into fewer reads. Pure geometry.
//
// Each read has a fixed cost, so a short *gap* between two ranges is cheaper to read than to skip.
// A merged read covers all of its ranges, and at least one. They need not be sorted, and may
// overlap.
#pragma once

#include <algorithm>

#include "base/bytes.h"

namespace h5fast {

struct Merged {
  size_t count;  // of ranges
  uint64_t offset, size;
};

// How many ranges from the front of `ranges` one read should cover. Each has `offset` and `size`,
// whose sum does not overflow.
template <class Range>
Merged coalesce(std::span<const Range> ranges, uint64_t most_gap, uint64_t most_merged) {
  const uint64_t begin = ranges[0].offset;
  uint64_t end = begin + ranges[0].size;
  size_t count = 1;
  for (; count < ranges.size(); ++count) {
    const Range& next = ranges[count];
    const uint64_t next_end = std::max<uint64_t>(end, next.offset + next.size);
    if (next.offset < begin || next.offset > end + most_gap || next_end - begin > most_merged)
      break;
    end = next_end;
  }
  return {count, begin, end - begin};
}

}  // namespace h5fast
