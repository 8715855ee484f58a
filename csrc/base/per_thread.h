// State that each thread keeps for itself, such as scratch memory.
//
// `thread_local` would not do for a type with a destructor: glibc allocates to register that, and
// ends the process if it cannot. Here a lack of memory is std::bad_alloc.
#pragma once

#include <pthread.h>

#include <memory>
#include <new>

namespace h5fast {

// Made on a thread's first use, and destroyed as the thread ends. Its own duration is static.
template <class T>
class PerThread {
 public:
  PerThread() {
    const auto destroy = [](void* state) { delete static_cast<T*>(state); };
    if (pthread_key_create(&key_, destroy)) throw std::bad_alloc();
  }

  T& get() const {
    if (void* state = pthread_getspecific(key_)) return *static_cast<T*>(state);
    auto made = std::make_unique<T>();
    if (pthread_setspecific(key_, made.get())) throw std::bad_alloc();
    return *made.release();
  }

 private:
  pthread_key_t key_;
};

// Owns a C library's context, which `kFree` frees.
template <auto kFree>
struct FreedBy {
  void operator()(auto* context) const { kFree(context); }
};

}  // namespace h5fast
