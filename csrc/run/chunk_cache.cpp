#include "run/chunk_cache.h"

#include <unistd.h>

#include <utility>

#include "base/errors.h"
#include "base/lru.h"
#include "plan/scatter.h"
#include "run/chunk_memory.h"
#include "storage/byte_source.h"

namespace h5fast::chunk_cache {
namespace {

// Each process has its own. This holds a buffer of `shuffle="chunks"`.
constexpr int64_t kMostRecentBytes = 32 * kMiB;
constexpr int64_t kBookkeepingBytes = 192;
constexpr double kShortRead = 4 * kMiB, kLongRead = 64 * kMiB;

std::atomic<int64_t> limit_bytes{0}, recent_bytes{0};
std::atomic<bool> is_eager{false};
std::atomic<pid_t> setter{0};

struct PrivateTiers {
  Chunk find_last(const ChunkKey& key) {
    if (last_hash.load(std::memory_order_relaxed) != (key.offset ^ key.version)) return nullptr;
    const std::lock_guard lock(mutex);
    return last_key == key ? last : nullptr;
  }

  void set_last(const ChunkKey& key, Chunk chunk, const Files* owner = nullptr) {
    const std::lock_guard lock(mutex);
    large_chunk_owner = owner;
    last_hash = key.offset ^ key.version;
    last_key = key;
    last.swap(chunk);
  }

  // What a full arena turns away may fill the recent tier once in each generation, so that all of
  // the limit serves shuffled passes. A worker's copy would serve only that worker.
  bool take_overflow(uint64_t generation, int64_t size) {
    if (process != setter) return false;
    if (overflow_generation != generation &&
        overflow_generation.exchange(generation) != generation) {
      overflow = 0;
    }
    const int64_t cost = size + kBookkeepingBytes;
    return overflow + cost <= recent_bytes && (overflow += cost) <= recent_bytes;
  }

  // A raw chunk is read whole for what may be one row, into fresh pages that cost several reads.
  // Past the first few, repeated reads must earn that, so a program that stops early loses little.
  bool can_afford_raw(const Plan& plan, int64_t step, int64_t size) {
    constexpr double kCostOfARead = 4 * kKiB;
    constexpr int64_t kReadsToEarn = 16, kMostDebt = 3 * kMiB * kReadsToEarn;
    double cost = 0;
    plan.for_each_touch(step, [&](const Touch& touch) {
      const Reach reach = reach_of(touch);
      cost += reach.bytes_wanted + reach.lines * kCostOfARead;
    });
    const int64_t debt = std::max<int64_t>(raw_debt - std::min<double>(cost, size), 0);
    raw_debt = debt < kMostDebt ? debt + kReadsToEarn * size : debt;
    return debt < kMostDebt;
  }

  Lru<ChunkKey, uint8_t[]> recent;
  const pid_t process = getpid();
  std::atomic<uint64_t> overflow_generation{0};
  std::atomic<int64_t> overflow{0}, raw_debt{0};

  std::atomic<uint64_t> last_hash{0};  // spares most lookups the lock
  std::mutex mutex;
  ChunkKey last_key{};
  Chunk last;
  std::atomic<const Files*> large_chunk_owner{nullptr};
};
PerProcess<PrivateTiers> private_tiers;

void clear_private_tiers() {
  PrivateTiers& own = private_tiers.get();
  own.recent.drop_if([](const ChunkKey&) { return true; });
  own.set_last({}, nullptr);
  own.overflow = own.raw_debt = 0;
}

double bytes_of(const Index& index) {
  double bytes = static_cast<double>(index.item_size);
  for (int64_t length : index.shape) bytes *= static_cast<double>(length);
  return bytes;
}

bool scopes_raw_to_handle(const Index& index) { return !is_eager && !index.files->hints.is_remote; }

// 0 unless it is made of ranges.
double bytes_swept(const Request& request) {
  double bytes = static_cast<double>(request.index->item_size);
  for (const Axis& axis : request.axes)
    bytes *= axis.is_range ? static_cast<double>(axis.count) : 0;
  return bytes;
}

bool wants_only_part(const Plan& plan, int64_t step) {
  double wanted = 0;
  plan.for_each_touch(step, [&](const Touch& touch) { wanted += reach_of(touch).bytes_wanted; });
  return wanted < static_cast<double>(plan.part.layout->chunk_bytes);
}

// Raw data is read again only if the same bytes are: one pass in slices comes back to each chunk.
uint64_t hash_of_read(const ChunkKey& key, const Plan& plan, int64_t step) {
  uint64_t hash = key.hash();
  bool is_first = true;
  plan.for_each_touch(step, [&](const Touch& touch) {
    if (std::exchange(is_first, false)) hash = mix(hash, reach_of(touch).begin);
  });
  return hash;
}

}  // namespace

void set_limit(int64_t bytes, bool eager, int arena_descriptor) {
  require(bytes >= 0, "the cache's limit is negative");
  limit_bytes = bytes;
  recent_bytes = std::min(bytes / 4, kMostRecentBytes);
  is_eager = eager;
  setter = arena_descriptor < 0 ? getpid() : 0;
  clear_private_tiers();
  if (arena_descriptor < 0 || !attach_arena(arena_descriptor)) {
    replace_arena(limit_bytes - recent_bytes, is_eager);
  }
}

void clear() {
  clear_private_tiers();
  replace_arena(limit_bytes - recent_bytes, is_eager);
}

int64_t limit() { return limit_bytes; }

void release_large_chunk(const Files& files) {
  PrivateTiers& own = private_tiers.get();
  if (own.large_chunk_owner == &files) own.set_last({}, nullptr);
}

// A short chunk is sound only at its own place in its own part, so those count too.
ChunkKey key_of(const Part& part, const ChunkEntry& chunk, uint64_t version) {
  const uint64_t meaning = mix(mix(part.layout->hash, part.rows), chunk.number);
  if (part.layout->pipeline.skips_all(chunk.mask) && scopes_raw_to_handle(*part.index)) {
    version = mix(version, part.index->opened_ns);
  }
  return {version, chunk.offset, chunk.size, chunk.mask, meaning};
}

// Unless all of it fits, reading megabytes for the sake of one row would seldom pay.
bool keeps_raw(const Index& index) {
  if (!index.opened_ns && scopes_raw_to_handle(index)) return false;
  return limit_bytes && (is_eager || bytes_of(index) <= static_cast<double>(arena_capacity()));
}

Policy Policy::of(std::span<const Request> requests, std::span<const Plan> plans) {
  if (!limit_bytes || plans.empty()) return {};
  Policy policy{.is_on = true, .last = &plans.back()};
  double bytes = 0, decoded = 0, chunks = 0;
  for (const Plan& plan : plans) {
    const Layout& layout = *plan.part.layout;
    const auto count = static_cast<double>(plan.size());
    bytes += count * static_cast<double>(layout.chunk_bytes);
    if (layout.pipeline.skips_all(0)) continue;
    decoded += count * static_cast<double>(layout.chunk_bytes);
    chunks += count;
  }
  for (const Request& request : requests) {
    const double swept = bytes_swept(request);
    if (swept <= kShortRead) continue;
    const double all = bytes_of(*request.index);
    policy.is_sweep |= !is_eager || swept >= std::min(all / 2, kLongRead);
    policy.is_whole |= swept == all;
  }
  // A second sweep over raw data would pay for a third that the page cache serves as fast.
  const bool fits = bytes <= static_cast<double>(arena_capacity()) && (chunks || is_eager);
  policy.uses_arena = !policy.is_sweep || fits || chunks == 1;
  // A large job would only push out what small ones need, and gain nothing by it.
  const auto recent = static_cast<double>(recent_bytes);
  policy.is_small = decoded <= recent / 8 && chunks <= 16;
  policy.is_moderate = decoded <= (chunks == 1 ? recent - kBookkeepingBytes : recent / 2);
  return policy;
}

Chunk Visit::find(const ChunkKey& key) {
  PrivateTiers& own = private_tiers.get();
  // A lease that is held already makes the arena the cheapest to ask.
  const bool asks_arena_first = lease_ && *lease_;
  if (const uint8_t* const found = asks_arena_first ? lease_->find(key) : nullptr) {
    return unowned(found);
  }
  if (Chunk found = own.recent.find(key)) return found;
  if (Chunk found = own.find_last(key)) return found;
  return !asks_arena_first && lease() ? unowned(lease_->find(key)) : nullptr;
}

Chunk Visit::find(const ChunkKey& key, const Policy& policy, const Plan& plan, int64_t step,
                  Keep& keep) {
  const Layout& layout = *plan.part.layout;
  const bool is_raw = layout.pipeline.skips_all(key.mask);
  const bool uses_arena = policy.uses_arena && sweep_came_before_ != false && lease();
  if (const uint8_t* const found = uses_arena ? lease_->find(key) : nullptr) {
    sweep_came_before_ = true;
    return unowned(found);
  }

  PrivateTiers& own = private_tiers.get();
  const bool is_last = !is_raw && &plan == policy.last && step == plan.size() - 1;
  const bool may_be_recent = !is_raw && policy.is_moderate;
  const bool is_begun =
      (may_be_recent || is_last) && !policy.is_whole && wants_only_part(plan, step);
  const bool suits_recent = may_be_recent && (policy.is_small || is_begun);
  if (Chunk found = own.find_last(key)) return found;
  if (suits_recent || (uses_arena && own.overflow)) {
    if (Chunk found = own.recent.find(key)) return found;
  }

  const int64_t size = is_raw ? key.size : layout.chunk_bytes;
  bool is_wanted_again = is_eager && !policy.is_sweep, is_turned_away = false;
  if (uses_arena && is_wanted_again) keep.in_arena = lease_->promise_room(size);
  if (uses_arena && !keep.in_arena) {
    const auto before = lease_->note_miss(is_raw ? hash_of_read(key, plan, step) : key.hash());
    if (policy.is_sweep && !sweep_came_before_) sweep_came_before_ = before.has_value();
    is_wanted_again |= policy.is_sweep ? *sweep_came_before_ : before.has_value();
    if (is_raw && !is_eager && is_wanted_again && !own.can_afford_raw(plan, step, size)) return {};
    keep.in_arena = is_wanted_again && lease_->promise_room(size);
    is_turned_away = is_wanted_again && !keep.in_arena;
    if (is_turned_away) lease_->turn_away(size, before);
  }

  // Whole chunks that come round in passes would only push each other out.
  keep.as_recent = (suits_recent && (is_begun || !is_turned_away || !is_eager)) ||
                   (is_turned_away && is_eager && own.take_overflow(lease_->generation(), size));
  const bool is_worth_a_copy = is_eager || static_cast<double>(size) <= kShortRead;
  keep.as_last = is_last &&
                 (is_begun || is_wanted_again || (is_worth_a_copy && !policy.is_whole)) &&
                 (size <= recent_bytes || plan.part.index->opened_ns);
  keep.files = plan.part.index->files.get();
  return nullptr;
}

std::shared_ptr<uint8_t[]> Visit::allocate(int64_t size) try {
  return chunk_heap.get().take(size);
} catch (const std::bad_alloc&) {
  return nullptr;  // The read may need less, or find that the chunk is damaged.
}

void Visit::add_private(const ChunkKey& key, Chunk chunk, int64_t size, Keep keep) {
  PrivateTiers& own = private_tiers.get();
  if (keep.as_recent && size + kBookkeepingBytes <= recent_bytes) {
    own.recent.add(key, std::move(chunk), size + kBookkeepingBytes, recent_bytes);
  } else if (keep.as_last) {
    own.set_last(key, std::move(chunk), size > recent_bytes ? keep.files : nullptr);
  }
}

}  // namespace h5fast::chunk_cache
