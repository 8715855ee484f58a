// Filter 2: the byte shuffle (see shuffle.h).
//
// For elements of 2 or 4 bytes, compilers vectorise the plain loop. Clang does not for 8 bytes, and
// none does for a table's record, so the tuned kernels take those. They are fast because they
// transpose in registers: interleaving the bytes of N vectors, log2(N) times over, turns N planes
// into whole elements.
#include "codecs/shuffle.h"

#include <algorithm>

#include "base/errors.h"
#include "base/pool.h"
#include "codecs/codec.h"
#include "codecs/constant.h"
#include "codecs/vectors.h"

namespace h5fast {
namespace {

void unshuffle_portable(const uint8_t* planes, size_t stride, auto size, size_t count,
                        uint8_t* __restrict out) {
  for (size_t i = 0; i < count; ++i) {
    for (int64_t j = 0; j < size; ++j) out[i * size + j] = planes[j * stride + i];
  }
}

#ifdef H5FAST_AVX2

constexpr size_t kStep = 32;  // elements at a time

// Afterwards the low halves of `v` hold elements 0 to 15 in order, and the high halves 16 to 31.
template <size_t kPlanes>
H5FAST_AVX2 inline __attribute__((always_inline)) void transpose(__m256i (&v)[kPlanes]) {
#pragma GCC unroll 4
  for (size_t round = 1; round < kPlanes; round *= 2) {
    __m256i w[kPlanes];
#pragma GCC unroll 8
    for (size_t i = 0; i < kPlanes / 2; ++i) {
      w[2 * i] = _mm256_unpacklo_epi8(v[i], v[i + kPlanes / 2]);
      w[2 * i + 1] = _mm256_unpackhi_epi8(v[i], v[i + kPlanes / 2]);
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < kPlanes; ++i) v[i] = w[i];
  }
}

// The kernels take at least kStep elements, and return how many they restored.
H5FAST_AVX2 size_t unshuffle_eights(const uint8_t* planes, size_t stride, size_t count,
                                    uint8_t* out) {
  for (size_t next = 0; next < count; next += kStep) {
    const size_t i = std::min(next, count - kStep);  // the last step overlaps the one before
    __m256i v[8];
    for (size_t j = 0; j < 8; ++j) v[j] = load32(planes + j * stride + i);
    transpose(v);
    for (size_t j = 0; j < 8; j += 2) {
      store32(out + 8 * i + 16 * j, _mm256_permute2x128_si256(v[j], v[j + 1], 0x20));
      store32(out + 8 * i + 16 * j + 128, _mm256_permute2x128_si256(v[j], v[j + 1], 0x31));
    }
  }
  return count;
}

// Any other size goes in tiles of 16 planes. A smaller element spills into those after it, which
// are written later.
H5FAST_AVX2 size_t unshuffle_tuned(const uint8_t* planes, size_t stride, size_t size, size_t count,
                                   uint8_t* out) {
  note_tuned_kernel();
  if (size == 8) return unshuffle_eights(planes, stride, count, out);
  const size_t spill = size < 16 ? 16 / size : 0;
  size_t i = 0;
  for (; i + kStep + spill <= count; i += kStep) {
    for (size_t next = 0; next < size; next += 16) {
      const size_t first = size < 16 ? 0 : std::min(next, size - 16);
      __m256i v[16];
      for (size_t j = 0; j < 16; ++j) {
        v[j] = load32(planes + std::min(first + j, size - 1) * stride + i);
      }
      transpose(v);
      uint8_t* to = out + i * size + first;
      for (size_t j = 0; j < 16; ++j, to += size) store16(to, _mm256_castsi256_si128(v[j]));
      for (size_t j = 0; j < 16; ++j, to += size) store16(to, _mm256_extracti128_si256(v[j], 1));
    }
  }
  return i;
}

#endif

size_t element_size(Parameters parameters) {
  if (parameter(parameters, 0) == 0) corrupt("the shuffle filter has no element size");
  return parameters[0];
}

size_t most_decoded(Parameters, Bytes in) { return in.size(); }

Bytes decode(Parameters parameters, Bytes in, MutableBytes out) {
  if (in.size() > out.size()) corrupt("the shuffled data is too long");
  const size_t size = element_size(parameters), count = in.size() / size;
  spread(count, in.size(), [&](size_t first, size_t last) {
    unshuffle(in.data() + first, count, size, last - first, out.data() + first * size);
  });
  std::copy(in.begin() + count * size, in.end(), out.begin() + count * size);
  return out.first(in.size());
}

void shuffle(const uint8_t* in, auto size, size_t count, uint8_t* __restrict out) {
  for (int64_t j = 0; j < size; ++j) {
    for (size_t i = 0; i < count; ++i) out[j * count + i] = in[i * size + j];
  }
}

std::vector<uint8_t> encode(Parameters parameters, Bytes in) {
  const size_t size = element_size(parameters), count = in.size() / size;
  std::vector<uint8_t> out(in.size());
  with_constant<2, 4>(size, [&](auto known) { shuffle(in.data(), known, count, out.data()); });
  std::copy(in.begin() + count * size, in.end(), out.begin() + count * size);
  return out;
}

}  // namespace

void unshuffle(const uint8_t* planes, size_t stride, size_t size, size_t count, uint8_t* out) {
  size_t done = 0;
#ifdef H5FAST_AVX2
  const bool suits = size > 2 && size != 4 && count >= kStep;
  if (suits && tuned()) done = unshuffle_tuned(planes, stride, size, count, out);
#endif
  with_constant<1, 2, 4, 8>(size, [=](auto known) {
    unshuffle_portable(planes + done, stride, known, count - done, out + done * size);
  });
}

const Codec kShuffle{2, "shuffle", most_decoded, decode, encode, 0, Codec::kScrambles};

}  // namespace h5fast
