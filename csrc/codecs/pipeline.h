// Undoing a dataset's filters on one chunk, and applying them.
//
// A *filter* is a codec with its parameters, and a *pipeline* is a dataset's filters in the order
// in which they were applied. They come in any order and may repeat. They are undone from last to
// first, and filter i is skipped where bit i of the chunk's *mask* is set.
//
// A pipeline never changes, so threads share it. The memory for each step is bounded both by the
// chunk's size and by what the stored bytes can hold, whatever sizes a damaged chunk states.
#pragma once

#include <vector>

#include "codecs/codec.h"

namespace h5fast {

struct Filter {
  const Codec* codec;
  std::vector<uint32_t> parameters;
};

[[noreturn]] void wrong_size(const char* verb, size_t actual, size_t expected);

class Pipeline {
 public:
  static constexpr size_t kMostFilters = 32;

  Pipeline() = default;
  explicit Pipeline(std::vector<Filter> filters);

  uint64_t hash() const;

  // Whether a chunk with this mask is stored as it is.
  bool skips_all(uint32_t mask) const { return (all_ & ~mask) == 0; }

  // The element size of a shuffle that would be undone last, or 0. A caller that sets bit 0 of the
  // mask can undo it while copying, and only for the elements that it wants.
  size_t final_shuffle(uint32_t mask) const;

  // Whether a chunk that was cut short would decode to other values, with no filter noticing.
  bool scrambles_if_cut(uint32_t mask) const;

  // Returns at most `size` bytes, or calls `corrupt`; the caller knows how few will do. They lie in
  // `target` if that is not empty, or else last until `stored` changes or this thread decodes
  // again.
  [[nodiscard]] Bytes decode(Bytes stored, uint32_t mask, size_t size,
                             MutableBytes target = {}) const;

  // Calls `corrupt` if `stored` is plainly too small for `size` bytes. Ask before setting a large
  // target aside.
  void check_size(Bytes stored, uint32_t mask, size_t size) const;

  std::vector<uint8_t> encode(Bytes chunk) const;

  // Gives back this thread's scratch memory if it grew large.
  static void trim();

 private:
  std::vector<Filter> filters_;
  uint32_t all_ = 0;
};

}  // namespace h5fast
