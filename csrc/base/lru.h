// The values that were used last, up to a total cost. Any thread may call any method.
//
// Values are shared, so one that is dropped lives until its last user is done. None is destroyed
// under the lock: closing a file or unmapping memory can take long, and other threads would wait.
#pragma once

#include <array>
#include <bit>
#include <list>
#include <memory>
#include <mutex>
#include <unordered_map>

namespace h5fast {

// A key is hashed by its 64-bit words, so it must have no padding.
template <class Key, class Value>
  requires std::has_unique_object_representations_v<Key>
class Lru {
 public:
  using Shared = std::shared_ptr<const Value>;

  // Null if it is not there.
  Shared find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    order_.splice(order_.begin(), order_, found->second);
    return found->second->value;
  }

  // Keeps the value that is there already, if there is one.
  void add(const Key& key, Shared value, int64_t cost, int64_t capacity) {
    Order added{{key, std::move(value), cost}}, dropped;
    const std::lock_guard lock(mutex_);
    if (!places_.emplace(key, added.begin()).second) return;
    order_.splice(order_.begin(), added);
    for (cost_ += cost; cost_ > capacity;) drop(std::prev(order_.end()), dropped);
  }

  void drop_if(auto matches) {
    Order dropped;
    const std::lock_guard lock(mutex_);
    for (auto next = order_.begin(); next != order_.end();) {
      if (const auto entry = next++; matches(entry->key)) drop(entry, dropped);
    }
  }

 private:
  struct Kept {
    Key key;
    Shared value;
    int64_t cost;
  };
  using Order = std::list<Kept>;
  struct Hash {
    size_t operator()(const Key& key) const {
      size_t hash = 0;
      for (uint64_t word : std::bit_cast<std::array<uint64_t, sizeof key / 8>>(key)) {
        hash = hash * 0x9e3779b97f4a7c15 + word;
      }
      return hash;
    }
  };

  void drop(typename Order::iterator entry, Order& dropped) {
    cost_ -= entry->cost;
    places_.erase(entry->key);
    dropped.splice(dropped.end(), order_, entry);
  }

  std::mutex mutex_;
  Order order_;  // the latest first
  std::unordered_map<Key, typename Order::iterator, Hash> places_;
  int64_t cost_ = 0;
};

}  // namespace h5fast
