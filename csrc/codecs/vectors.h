// What the tuned kernels share: loads and stores at any address, and a sign that one has run.
//
// A *tuned* kernel uses AVX2, and runs only if `tuned()` holds. Each has a *portable* twin that
// gives the same bytes on any CPU. Tests and fuzzers run both, and compare them.
#pragma once

#include "base/cpu.h"

namespace h5fast {

// By this the fuzzers see that they compare two different kernels. It is a flag and not a count, so
// that threads do not keep writing to one cache line.
inline std::atomic<bool> tuned_kernel_ran{false};

inline void note_tuned_kernel() {
  if (!tuned_kernel_ran.load(std::memory_order_relaxed)) tuned_kernel_ran = true;
}

#ifdef H5FAST_AVX2

H5FAST_AVX2 inline __m128i load16(const void* at) {
  return _mm_loadu_si128(static_cast<const __m128i*>(at));
}
H5FAST_AVX2 inline __m256i load32(const void* at) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(at));
}
H5FAST_AVX2 inline void store16(void* at, __m128i v) {
  _mm_storeu_si128(static_cast<__m128i*>(at), v);
}
H5FAST_AVX2 inline void store32(void* at, __m256i v) {
  _mm256_storeu_si256(static_cast<__m256i*>(at), v);
}

#endif

}  // namespace h5fast
