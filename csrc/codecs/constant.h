// Giving a loop a size as a compile-time constant, where the size is a common one.
//
// With a constant size, compilers inline `memcpy`, and unroll and vectorise loops over the bytes of
// an element. The loop is written once, so all sizes give the same results.
#pragma once

#include <cstdint>
#include <type_traits>

namespace h5fast {

// Calls `work` once with `size`, as a std::integral_constant if it is one of `kCommon`.
template <int64_t... kCommon>
void with_constant(int64_t size, auto work) {
  if (!((size == kCommon && (work(std::integral_constant<int64_t, kCommon>()), true)) || ...)) {
    work(size);
  }
}

}  // namespace h5fast
