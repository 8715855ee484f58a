// Memory for cached chunks, from one heap that all threads share.
//
// With malloc, each thread's arena would keep the most that it ever held, and a cache that many
// threads fill would grow to several times its capacity.
//
// The heap cuts large *mappings* into *stretches*. It takes the smallest free stretch that fits,
// and joins free neighbours. Each stretch shares the ownership of its mapping, and a mapping that
// is all free is not listed, so that it goes back to the system.
#pragma once

#include <sys/mman.h>

#include <map>
#include <mutex>
#include <set>

#include "base/bytes.h"
#include "base/per_process.h"
#include "base/system.h"

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(at, size)
#define ASAN_UNPOISON_MEMORY_REGION(at, size)
#endif

namespace h5fast {

class ChunkHeap {
 public:
  // It is uninitialised.
  std::shared_ptr<uint8_t[]> take(size_t wanted) {
    const size_t size = (wanted / 64 + 1) * 64;  // whole cache lines, with a gap for ASan
    std::unique_lock lock(mutex_);
    const auto best = by_size_.lower_bound({size, nullptr});
    Stretch taken = best == by_size_.end() ? map(std::max<size_t>(size, 8 * kMiB))
                                           : unlist(by_address_.find(best->second));
    if (taken.size > size) list({taken.mapping, taken.at + size, taken.size - size});
    lock.unlock();
    taken.size = size;
    ASAN_UNPOISON_MEMORY_REGION(taken.at, wanted);
    return {taken.at, [this, taken](uint8_t*) mutable { give_back(std::move(taken)); }};
  }

 private:
  struct Stretch {
    std::shared_ptr<const MutableBytes> mapping;
    uint8_t* at;
    size_t size;

    bool ends_at(const Stretch& next) const {
      return mapping == next.mapping && at + size == next.at;
    }
  };

  static Stretch map(size_t size) {
    const auto unmap = [](MutableBytes* bytes) {
      ASAN_UNPOISON_MEMORY_REGION(bytes->data(), bytes->size());
      munmap(bytes->data(), bytes->size());
      delete bytes;
    };
    const std::shared_ptr<MutableBytes> mapping(new MutableBytes, unmap);
    void* at = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (at == MAP_FAILED) throw std::bad_alloc();
    *mapping = {static_cast<uint8_t*>(at), size};
    advise_huge_pages(at, size);
    ASAN_POISON_MEMORY_REGION(at, size);
    return {mapping, mapping->data(), size};
  }

  // `freed` outlives the lock, so nothing is unmapped under it.
  void give_back(Stretch freed) noexcept try {
    ASAN_POISON_MEMORY_REGION(freed.at, freed.size);
    const std::lock_guard lock(mutex_);
    const auto next = by_address_.lower_bound(freed.at);
    if (next != by_address_.begin() && std::prev(next)->second.ends_at(freed)) {
      const size_t before = unlist(std::prev(next)).size;
      freed.at -= before;
      freed.size += before;
    }
    if (next != by_address_.end() && freed.ends_at(next->second)) freed.size += unlist(next).size;
    if (freed.size < freed.mapping->size()) list(freed);
  } catch (const std::bad_alloc&) {
    // With no memory to list it, the stretch is not used again.
  }

  void list(const Stretch& free) {
    by_address_.emplace(free.at, free);
    by_size_.emplace(free.size, free.at);
  }

  Stretch unlist(std::map<uint8_t*, Stretch>::iterator free) {
    by_size_.erase({free->second.size, free->first});
    return std::move(by_address_.extract(free).mapped());
  }

  std::mutex mutex_;
  std::map<uint8_t*, Stretch> by_address_;
  std::set<std::pair<size_t, uint8_t*>> by_size_;
};

inline PerProcess<ChunkHeap> chunk_heap;

}  // namespace h5fast
