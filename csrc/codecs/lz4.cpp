// Filter 32004: LZ4 blocks (see blocks.h). A block as long as its decoded size is stored raw.
#include <algorithm>
#include <climits>

#include "base/pool.h"
#include "codecs/blocks.h"
#include "codecs/codec.h"
#include "codecs/libraries.h"

namespace h5fast {
namespace {

size_t most_decoded(Parameters, Bytes in) {
  return std::min(BlockReader(in).decoded_size, in.size() * kLz4Expansion);
}

Bytes decode(Parameters, Bytes in, MutableBytes out) {
  const BlockReader header(in);
  if (header.decoded_size > out.size()) corrupt("the LZ4 stream holds too much");
  if (header.block_size == 0) corrupt("the LZ4 block size is zero");
  out = out.first(header.decoded_size);
  const size_t step = header.block_size;
  spread(ceil_div(out.size(), step), out.size(), [&](int64_t first, int64_t last) {
    BlockReader blocks = header;
    for (int64_t i = 0; i < last; ++i) {
      const Bytes block = blocks.next_block();
      if (i < first) continue;
      const MutableBytes to = out.subspan(i * step, std::min<size_t>(step, out.size() - i * step));
      if (block.size() == to.size()) {
        std::copy(block.begin(), block.end(), to.begin());
      } else {
        decode_lz4_block(block, to);
      }
    }
  });
  return out;
}

std::vector<uint8_t> encode(Parameters, Bytes in) {
  constexpr size_t kBlock = 4 * kMiB;
  std::vector<uint8_t> out(BlockReader::kHeaderBytes + in.size() + 4 * ceil_div(in.size(), kBlock));
  store_big_endian(out.data(), 8, in.size());
  store_big_endian(out.data() + 8, 4, std::min(in.size(), kBlock));
  uint8_t* to = out.data() + BlockReader::kHeaderBytes;
  for (size_t at = 0; at < in.size(); at += kBlock) {
    const int size = static_cast<int>(std::min(kBlock, in.size() - at));
    int stored = LZ4_compress_default(reinterpret_cast<const char*>(&in[at]),
                                      reinterpret_cast<char*>(to + 4), size, size - 1);
    if (stored <= 0) std::memcpy(to + 4, &in[at], stored = size);
    store_big_endian(to, 4, stored);
    to += 4 + stored;
  }
  out.resize(to - out.data());
  return out;
}

}  // namespace

void decode_lz4_block(Bytes in, MutableBytes out) {
  if (in.size() > INT_MAX || out.size() > INT_MAX) corrupt("an LZ4 block is too long");
  const int size = LZ4_decompress_safe(reinterpret_cast<const char*>(in.data()),
                                       reinterpret_cast<char*>(out.data()),
                                       static_cast<int>(in.size()), static_cast<int>(out.size()));
  if (size != static_cast<int>(out.size())) corrupt("an LZ4 block is damaged");
}

const Codec kLz4{32004, "lz4", most_decoded, decode, encode};

}  // namespace h5fast
