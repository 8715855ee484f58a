// A Blosc2 frame: a header with named metalayers, Blosc chunks, and then an index of those, which
// is a Blosc chunk itself. The header is msgpack whose numbers are big-endian, of fixed widths.
//
// It is read here because C-Blosc2's reader starts as many threads as the header names, and sets
// up a compressor for each frame. Every place and size that a frame states is checked against its
// bytes, which must outlive this object.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace h5fast {

class BloscFrame {
 public:
  explicit BloscFrame(Bytes in);

  // Its own header and those of its chunks agree on this.
  size_t decoded_size() const { return decoded_size_; }
  int64_t item_size() const { return item_size_; }

  // The metalayer that says how an array was cut into tiles; empty for a plain frame.
  Bytes tiling_layer() const;

  // The stored bytes of chunk `i`; empty if it is all zeros, which only the index records.
  Bytes chunk(size_t i) const;
  // What the chunk that this gave decodes to.
  size_t size_of(Bytes chunk) const;

 private:
  Bytes header_, chunks_;
  size_t decoded_size_, chunk_size_;
  int64_t item_size_;
  std::vector<uint8_t> index_;
};

}  // namespace h5fast
