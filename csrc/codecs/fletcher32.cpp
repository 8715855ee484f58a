// Filter 3: the data, then two 16-bit sums of its big-endian words, modulo 65535.
//
// Swapping a word's bytes multiplies it by 256 modulo 65535. So the kernels sum little-endian
// words, and the totals are swapped once. The tuned kernel is fast because it adds 16 words at a
// time, where each step of the plain loop waits for the one before.
#include <algorithm>

#include "base/errors.h"
#include "codecs/codec.h"
#include "codecs/vectors.h"

namespace h5fast {
namespace {

constexpr uint64_t kModulus = 65535;

// HDF5 keeps a nonzero multiple of the modulus as 0xffff.
uint64_t reduce(uint64_t sum) { return sum ? (sum - 1) % kModulus + 1 : 0; }

struct Sums {
  uint64_t words = 0;
  uint64_t running = 0;
};

void add_portable(Sums& sums, Bytes data) {
  while (!data.empty()) {
    const Bytes block = data.first(std::min<size_t>(data.size(), 64 * kKiB));
    for (size_t i = 0; i + 1 < block.size(); i += 2) {
      sums.running += sums.words += block[i] | block[i + 1] << 8;
    }
    if (block.size() % 2) sums.running += sums.words += block.back();
    sums = {reduce(sums.words), reduce(sums.running)};
    data = data.subspan(block.size());
  }
}

#ifdef H5FAST_AVX2
// Each of the 16 words of a vector has sums of its own. Returns the bytes that are left over.
H5FAST_AVX2 Bytes add_tuned(Sums& sums, Bytes data) {
  note_tuned_kernel();
  const __m256i low_half = _mm256_set1_epi32(0xffff);
  while (data.size() >= 32) {
    const size_t vectors = std::min<size_t>(data.size() / 32, 256);  // no lane overflows
    __m256i lanes[4] = {};  // words and running sums of the even words, then of the odd ones
    for (size_t i = 0; i < vectors; ++i) {
      const __m256i v = load32(&data[32 * i]);
      lanes[0] = _mm256_add_epi32(lanes[0], _mm256_and_si256(v, low_half));
      lanes[1] = _mm256_add_epi32(lanes[1], lanes[0]);
      lanes[2] = _mm256_add_epi32(lanes[2], _mm256_srli_epi32(v, 16));
      lanes[3] = _mm256_add_epi32(lanes[3], lanes[2]);
    }
    uint32_t totals[4][8];
    std::memcpy(totals, lanes, sizeof totals);
    sums.running += 16 * vectors * sums.words;
    for (uint64_t place = 0; place < 16; ++place) {
      const uint64_t words = totals[place % 2 * 2][place / 2];
      const uint64_t running = totals[place % 2 * 2 + 1][place / 2];
      sums.words += words;
      sums.running += 16 * running - place * words;
    }
    sums = {reduce(sums.words), reduce(sums.running)};
    data = data.subspan(32 * vectors);
  }
  return data;
}
#endif

// The four stored bytes, read as one big-endian number.
uint32_t checksum(Bytes data) {
  Sums sums;
#ifdef H5FAST_AVX2
  if (tuned()) data = add_tuned(sums, data);
#endif
  add_portable(sums, data);
  return static_cast<uint32_t>(sums.words << 16 | sums.running);
}

Bytes decode(Parameters, Bytes in, MutableBytes) {
  if (in.size() < 4) corrupt("the chunk is too short for its Fletcher32 checksum");
  const Bytes data = in.first(in.size() - 4);
  const uint32_t expected = checksum(data);
  // HDF5 before 1.6.3 stored each sum in the other byte order.
  const uint32_t legacy = (expected & 0x00ff00ff) << 8 | (expected >> 8 & 0x00ff00ff);
  const uint64_t stored = load_big_endian(in.data() + data.size(), 4);
  if (stored != expected && stored != legacy) corrupt("the Fletcher32 checksum does not match");
  return data;
}

std::vector<uint8_t> encode(Parameters, Bytes in) {
  std::vector<uint8_t> out(in.size() + 4);
  std::ranges::copy(in, out.begin());
  store_big_endian(out.data() + in.size(), 4, checksum(in));
  return out;
}

}  // namespace

const Codec kFletcher32{3, "fletcher32", nullptr, decode, encode, 4};

}  // namespace h5fast
