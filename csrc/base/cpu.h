// Run-time choice between a tuned kernel and its portable twin.
//
// One build must run on every x86-64 CPU, so only functions marked H5FAST_AVX2 or H5FAST_AVX512 use
// newer instructions, and they are called only if `tuned` or `tuned_wide` says so. Twins give the
// same bytes.
#pragma once

#include <atomic>

#if defined(__x86_64__)
#include <immintrin.h>
#define H5FAST_AVX2 __attribute__((target("avx2,bmi,bmi2,lzcnt")))
#define H5FAST_AVX512 \
  __attribute__((target("avx2,bmi,bmi2,lzcnt,popcnt,avx512bw,avx512vbmi,avx512vbmi2,gfni")))
#endif

namespace h5fast {

inline bool cpu_has_tuned_kernels() {
#ifdef H5FAST_AVX2
  // Every CPU with BMI2 has LZCNT, which Clang 14 cannot ask for.
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") &&
         __builtin_cpu_supports("bmi2");
#else
  return false;
#endif
}

inline bool cpu_has_wide_kernels() {
#ifdef H5FAST_AVX512
  return cpu_has_tuned_kernels() && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("avx512vbmi2") &&
         __builtin_cpu_supports("gfni");
#else
  return false;
#endif
}

// Tests and fuzzers turn these off to compare the twins.
inline std::atomic<bool> tuned_kernels{cpu_has_tuned_kernels()},
    wide_kernels{cpu_has_wide_kernels()};

inline bool tuned() { return tuned_kernels.load(std::memory_order_relaxed); }
inline bool tuned_wide() { return tuned() && wide_kernels.load(std::memory_order_relaxed); }

}  // namespace h5fast
