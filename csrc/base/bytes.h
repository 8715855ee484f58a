// Views of bytes, and scratch memory.
//
// `Bytes` and `MutableBytes` own nothing. Fresh memory costs a page fault for every 4 KiB, so each
// thread keeps `Buffer`s and uses them for chunk after chunk.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <span>

namespace h5fast {

using Bytes = std::span<const uint8_t>;
using MutableBytes = std::span<uint8_t>;

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return a / b + (a % b != 0); }

inline uint64_t load_big_endian(const uint8_t* at, int size) {
  uint64_t value = 0;
  for (int i = 0; i < size; ++i) value = value << 8 | at[i];
  return value;
}

// `size` is 2, 4 or 8. Compilers make one load of each case.
inline uint64_t load_little_endian(const uint8_t* at, int size) {
  const auto two = [&](int i) { return uint64_t{at[i]} | uint64_t{at[i + 1]} << 8; };
  if (size == 8) return two(0) | two(2) << 16 | two(4) << 32 | two(6) << 48;
  return size == 4 ? two(0) | two(2) << 16 : two(0);
}

inline void store_big_endian(uint8_t* at, int size, uint64_t value) {
  for (int i = size - 1; i >= 0; --i, value >>= 8) at[i] = static_cast<uint8_t>(value);
}

// Uninitialised memory that is reused from chunk to chunk.
class Buffer {
 public:
  // Growing loses the contents.
  MutableBytes get(size_t size);

  // Gives back memory that only an unusually large chunk needed.
  void trim();

 private:
  struct Free {
    void operator()(uint8_t* memory) const;
  };
  std::unique_ptr<uint8_t, Free> memory_;
  size_t capacity_ = 0;
};

}  // namespace h5fast
