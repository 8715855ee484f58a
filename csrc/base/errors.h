// What can go wrong in a job.
//
// A *fault* is trouble with a file: its bytes are corrupt, it has changed since it was indexed, the
// system refused a call, only h5py has its decoder, or remote storage did not deliver it.
// `_base/errors.py` has an exception for each.
//
// A wrong argument or a damaged index is std::invalid_argument, and a lack of memory
// std::bad_alloc. Nothing that a file or a caller supplies may end the process.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace h5fast {

// Thrown where it happens; the task adds the place.
struct Fault : std::runtime_error {
  // kUnverified: only a file's ctime changed, so Python must compare its metadata with the index.
  enum class Kind { kCorrupt, kChanged, kSystem, kNotOurs, kRemote, kUnverified };

  Fault(Kind kind, const std::string& what, int error_number = 0)
      : std::runtime_error(what), kind(kind), error_number(error_number) {}

  Kind kind;
  int error_number;
  std::string path;
  std::string dataset;
  std::vector<int64_t> chunk;  // coordinates of its first element; empty if no chunk is to blame
};

[[noreturn]] inline void corrupt(const std::string& what) {
  throw Fault(Fault::Kind::kCorrupt, what);
}

// For sound bytes that need a decoder which only h5py has. Python then reads through h5py.
[[noreturn]] inline void not_ours(const std::string& why) {
  throw Fault(Fault::Kind::kNotOurs, why);
}

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline int64_t checked_sum(int64_t a, int64_t b) {
  int64_t sum;
  require(!__builtin_add_overflow(a, b, &sum), "a size does not fit in 64 bits");
  return sum;
}

inline int64_t checked_product(int64_t a, int64_t b) {
  int64_t product;
  require(!__builtin_mul_overflow(a, b, &product), "a size does not fit in 64 bits");
  return product;
}

}  // namespace h5fast
