// Filter 32008. Parameter 2 is the element size, 3 the block length in elements, 4 the compressor.
//
// Full blocks come first, then one of the remainder rounded down to 8 elements, then up to 7 raw
// elements. A block of n elements is 8 * size rows of n / 8 bytes; row 8 * j + k holds bit k of
// byte j of each element. With a compressor, the blocks are framed as in blocks.h.
#include <algorithm>
#include <optional>

#include "base/per_thread.h"
#include "base/pool.h"
#include "codecs/blocks.h"
#include "codecs/codec.h"
#include "codecs/libraries.h"
#include "codecs/shuffle.h"
#include "codecs/vectors.h"

namespace h5fast {
namespace {

enum Compressor : uint32_t { kNone = 0, kWithLz4 = 2, kWithZstd = 3 };

// Transposes the 8 by 8 matrix of bits in each 64-bit word, by exchanging ever larger squares
// across its diagonal. `Words` is one word or a vector of them.
template <class Words>
[[gnu::always_inline]] inline void transpose_bits(Words& bits) {
  constexpr uint64_t kSquares[] = {0x00aa00aa00aa00aa, 0x0000cccc0000cccc, 0x00000000f0f0f0f0};
  for (int i = 0; i < 3; ++i) {
    const Words differ = (bits ^ bits >> (7 << i)) & kSquares[i];
    bits ^= differ ^ differ << (7 << i);
  }
}

// Turns 8 rows of bits, `stride` apart, into 8 * `count` bytes.
void join_bits_portable(const uint8_t* rows, size_t stride, size_t count, uint8_t* out) {
  for (size_t i = 0; i < count; ++i) {
    uint64_t bits = 0;
    for (int k = 0; k < 8; ++k) bits |= uint64_t{rows[k * stride + i]} << 8 * k;
    transpose_bits(bits);
    for (int k = 0; k < 8; ++k) out[8 * i + k] = static_cast<uint8_t>(bits >> 8 * k);
  }
}

#ifdef H5FAST_AVX2
// The same, but fast: the byte shuffle gathers the matrices, and four are transposed at a time.
// Returns how many it did.
H5FAST_AVX2 size_t join_bits_tuned(const uint8_t* rows, size_t stride, size_t count, uint8_t* out) {
  using FourWords = uint64_t __attribute__((vector_size(32)));
  note_tuned_kernel();
  count -= count % 4;
  unshuffle(rows, stride, 8, count, out);
  for (size_t i = 0; i < count; i += 4) {
    auto bits = FourWords(load32(out + 8 * i));
    transpose_bits(bits);
    store32(out + 8 * i, __m256i(bits));
  }
  return count;
}
#endif

PerThread<Buffer> plane_buffers, block_buffers;

void unshuffle_bits(Bytes block, size_t size, uint8_t* out) {
  Buffer& scratch = plane_buffers.get();
  uint8_t* planes = scratch.get(block.size()).data();
  const size_t count = block.size() / size, row = count / 8;
  for (size_t at = 0; at < block.size(); at += count) {
    size_t done = 0;
#ifdef H5FAST_AVX2
    if (tuned()) done = join_bits_tuned(&block[at], row, row, planes + at);
#endif
    join_bits_portable(&block[at] + done, row, row - done, planes + at + 8 * done);
  }
  unshuffle(planes, count, size, count, out);
  scratch.trim();
}

size_t most_decoded(Parameters parameters, Bytes in) {
  if (parameter(parameters, 4) == kNone) return in.size();
  return std::min(BlockReader(in).decoded_size, in.size() * kZstdExpansion);
}

Bytes decode(Parameters parameters, Bytes in, MutableBytes out) {
  const size_t size = parameter(parameters, 2);
  const uint32_t compressor = parameter(parameters, 4);
  if (size == 0) corrupt("the bitshuffle filter has no element size");
  if (compressor != kNone && compressor != kWithLz4 && compressor != kWithZstd) {
    corrupt("the bitshuffle filter names an unknown compressor");
  }
  std::optional<BlockReader> header;
  if (compressor != kNone) header.emplace(in);
  const size_t total = header ? header->decoded_size : in.size();
  size_t length = header ? header->block_size / size : parameter(parameters, 3);
  if (length == 0) length = std::max<size_t>(128, 8192 / size / 8 * 8);
  if (total > out.size()) corrupt("the bitshuffle stream holds too much");
  if (total % size || length % 8) corrupt("the bitshuffle sizes do not fit the element size");

  const size_t shuffled = total - total % (8 * size);
  const size_t step = std::min(length * size, std::max<size_t>(shuffled, 1));
  const int64_t count = ceil_div(shuffled, step);
  // The raw elements count as one more block.
  spread(count + 1, total, [&](int64_t first, int64_t last) {
    Buffer& scratch = block_buffers.get();
    std::optional<BlockReader> blocks = header;
    for (int64_t i = 0; i < std::min(last, count); ++i) {
      const size_t at = i * step, bytes = std::min(step, shuffled - at);
      Bytes block = blocks ? blocks->next_block() : in.subspan(at, bytes);
      if (i < first) continue;
      if (blocks) {
        const MutableBytes plain = scratch.get(bytes);
        (compressor == kWithLz4 ? decode_lz4_block : decode_zstd_frame)(block, plain);
        block = plain;
      }
      unshuffle_bits(block, size, &out[at]);
    }
    if (last > count) {
      const Bytes raw = blocks ? blocks->take(total - shuffled) : in.subspan(shuffled);
      std::copy(raw.begin(), raw.end(), out.begin() + shuffled);
    }
    scratch.trim();
  });
  return out.first(total);
}

}  // namespace

const Codec kBitshuffle{32008,   "bitshuffle",   most_decoded,     decode,
                        nullptr, Codec::kVaries, Codec::kScrambles};

}  // namespace h5fast
