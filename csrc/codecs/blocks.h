// The framing that the LZ4 and bitshuffle filters share.
//
// They cut a chunk into *blocks* of one decoded size, but for the last, and compress each by
// itself. So threads can share one chunk. All numbers are big-endian:
//
//   u64 decoded size, u32 block size, then for each block: u32 stored size, stored bytes.
//
// The reader never passes the end of the chunk. The two sizes are as the file states them.
#pragma once

#include "base/bytes.h"
#include "base/errors.h"

namespace h5fast {

class BlockReader {
 public:
  static constexpr size_t kHeaderBytes = 12;

  explicit BlockReader(Bytes in) : rest_(in) {
    decoded_size = load_big_endian(take(8).data(), 8);
    block_size = load_big_endian(take(4).data(), 4);
  }

  Bytes next_block() { return take(load_big_endian(take(4).data(), 4)); }

  Bytes take(size_t size) {
    if (size > rest_.size()) corrupt("a block runs past the end of the chunk");
    const Bytes taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  size_t decoded_size;
  size_t block_size;

 private:
  Bytes rest_;
};

}  // namespace h5fast
