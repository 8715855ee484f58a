// What every program here needs: choices drawn from bytes, and memory with hard edges.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include "base/bytes.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);

namespace h5fast::fuzz {

inline void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "expected that %s\n", what);
  std::abort();
}

// Past their end, the bytes are zeros.
class Choices {
 public:
  explicit Choices(Bytes bytes) : rest_(bytes) {}

  uint64_t number(size_t bytes) {
    bytes = std::min(bytes, rest_.size());
    const uint64_t value = load_big_endian(rest_.data(), static_cast<int>(bytes));
    rest_ = rest_.subspan(bytes);
    return value;
  }

  int64_t below(int64_t limit) { return number(limit <= 256 ? 1 : limit <= 65536 ? 2 : 4) % limit; }
  int64_t between(int64_t low, int64_t high) { return low + below(high - low + 1); }
  bool one_in(int64_t count) { return below(count) == count - 1; }
  Bytes rest() const { return rest_; }

 private:
  Bytes rest_;
};

// Hands out bytes that touch an unmapped page. That catches an overrun by the prebuilt libraries
// too, which no sanitizer sees into.
class Fenced {
 public:
  static constexpr size_t kMostBytes = 4 * kMiB;

  Fenced() {
    const size_t page = sysconf(_SC_PAGESIZE);
    void* all = mmap(nullptr, kMostBytes + 2 * page, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    expect(all != MAP_FAILED, "there is memory");
    begin_ = static_cast<uint8_t*>(all) + page;
    expect(mprotect(begin_, kMostBytes, PROT_READ | PROT_WRITE) == 0, "there is memory");
  }

  MutableBytes get(size_t size, bool fence_after) {
    expect(size <= kMostBytes, "the input is small");
    return {begin_ + (fence_after ? kMostBytes - size : 0), size};
  }

 private:
  uint8_t* begin_;
};

inline bool same(Bytes a, Bytes b) {
  return a.size() == b.size() && (a.empty() || !std::memcmp(a.data(), b.data(), a.size()));
}

}  // namespace h5fast::fuzz
