// State that a forked child must not share with its parent: one T for each process, made on
// first use.
//
// A fork can come while another thread holds T's lock, and taking that lock beforehand could
// deadlock with h5py's own fork handler. So the child abandons its parent's T without touching it.
// T is never destroyed either: pool threads may still use it while the process exits.
#pragma once

#include <pthread.h>

#include <atomic>

namespace h5fast {

template <class T>
class PerProcess {
 public:
  PerProcess() {
    pthread_atfork(nullptr, nullptr, [] { instance_.store(nullptr); });
  }

  T& get() {
    T* current = instance_.load(std::memory_order_acquire);
    if (current) return *current;
    T* made = new T;
    if (instance_.compare_exchange_strong(current, made)) return *made;
    delete made;
    return *current;
  }

 private:
  static inline std::atomic<T*> instance_{nullptr};
};

}  // namespace h5fast
