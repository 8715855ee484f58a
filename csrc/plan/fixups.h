// Changes to stored bytes on their way into the result.
//
// h5py does not return padded strings as they are stored, and some callers ask for native byte
// order. A *fixup* is one such change, to the same bytes of every element. It is made in the result
// and never in a decoded chunk, so the cache holds the same bytes for every request. Swapping twice
// would undo it, so each element of the result is fixed up exactly once.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace h5fast {

// `count` adjacent members of `size` bytes each, from byte `offset` of every element.
struct Fixup {
  enum Kind : int { kSwapBytes, kZeroAfterNul, kZeroTrailingSpaces, kKinds };

  Kind kind;
  int64_t offset, size, count;
};

// Those that apply when only `size` bytes from `offset` of each element are read, moved to match.
std::vector<Fixup> select_fixups(const std::vector<Fixup>& all, int64_t offset, int64_t size,
                                 bool native_order);

// `elements` holds a whole number of them.
void apply_fixups(const std::vector<Fixup>& fixups, int64_t element_size, MutableBytes elements);

}  // namespace h5fast
