// Copying a match 16 bytes at a time, for LZF and deflate.
//
// A *match* repeats `length` bytes from `distance` bytes back, and overlaps its own output if it is
// longer than that. Byte loops and a branch on the distance are the usual answer. Here one byte
// shuffle repeats the pattern for any distance, so a match of up to 16 bytes takes no branch.
//
// The caller checks the distance, and leaves room for 32 bytes of rubbish after the match.
#pragma once

#include <algorithm>
#include <array>

#include "base/bytes.h"
#include "codecs/vectors.h"

#ifdef H5FAST_AVX2

namespace h5fast {

// Entry d - 1 repeats the first d bytes of a vector, whole `step` bytes at a time.
struct alignas(32) Repeat {
  uint8_t pattern[16];
  size_t step;
};

inline constexpr auto kRepeats = [] {
  std::array<Repeat, 16> repeats{};
  for (size_t d = 1; d <= 16; ++d) {
    for (size_t i = 0; i < 16; ++i) repeats[d - 1].pattern[i] = static_cast<uint8_t>(i % d);
    repeats[d - 1].step = 16 - 16 % d;
  }
  return repeats;
}();

inline const Repeat& repeat_for(size_t distance) {
  return kRepeats[std::min<size_t>(distance - 1, 15)];
}

// Writes a match's first 16 bytes, with no branch, and returns them.
H5FAST_AVX2 inline __m128i start_match(uint8_t* out, size_t distance, const Repeat& repeat) {
  const __m128i head = _mm_shuffle_epi8(load16(out - distance), load16(repeat.pattern));
  store16(out, head);
  return head;
}

// Writes the rest of a longer match, and up to 32 bytes after it.
H5FAST_AVX2 inline void finish_match(uint8_t* out, size_t distance, size_t length, __m128i head) {
  if (distance <= 16) {
    const size_t step = kRepeats[distance - 1].step;
    size_t done = step;
    do {
      store16(out + done, head);
      store16(out + done + step, head);
    } while ((done += 2 * step) < length);
  } else {
    const uint8_t* from = out - distance;
    size_t done = 16;
    do {
      store16(out + done, load16(from + done));
      store16(out + done + 16, load16(from + done + 16));
    } while ((done += 32) < length);
  }
}

}  // namespace h5fast

#endif
