#include "base/bytes.h"

#include <cstdlib>
#include <new>

#include "base/system.h"

namespace h5fast {

namespace {
constexpr size_t kHugePage = 2 * kMiB;
constexpr size_t kKeptBytes = 8 * kMiB;
}  // namespace

void Buffer::Free::operator()(uint8_t* memory) const { std::free(memory); }

MutableBytes Buffer::get(size_t size) {
  if (size > capacity_ || !memory_) {
    memory_.reset();
    capacity_ = 0;
    const bool huge = size >= 2 * kHugePage;
    void* memory = nullptr;
    if (posix_memalign(&memory, huge ? kHugePage : 64, size ? size : 1)) throw std::bad_alloc();
    if (huge) advise_huge_pages(memory, size);
    memory_.reset(static_cast<uint8_t*>(memory));
    capacity_ = size;
  }
  return {memory_.get(), size};
}

void Buffer::trim() {
  if (capacity_ > kKeptBytes) *this = {};
}

}  // namespace h5fast
