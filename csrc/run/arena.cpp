#include "run/arena.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <chrono>
#include <mutex>
#include <utility>

#include "base/counters.h"
#include "base/per_process.h"
#include "base/system.h"

namespace h5fast {
namespace {

using Word = std::atomic<uint64_t>;
static_assert(Word::is_always_lock_free, "processes cannot share an atomic that has a lock");
constexpr auto kRelaxed = std::memory_order_relaxed;

// The arena is counted in units. A *place* is the number of an entry's first unit, from 1.
constexpr int64_t kUnit = 64;

// The arena's state and each bucket are a generation over a place. The state's is the first free
// one, and it may be closed.
constexpr int kPlaceBits = 36;
constexpr uint64_t kClosed = uint64_t{1} << kPlaceBits;
constexpr uint64_t kLastGeneration = UINT64_MAX >> (kPlaceBits + 1);
constexpr uint64_t pack(uint64_t generation, uint64_t place) {
  return generation << (kPlaceBits + 1) | place;
}
constexpr uint64_t generation_of(uint64_t word) { return word >> (kPlaceBits + 1); }
constexpr int64_t place_of(uint64_t word) { return static_cast<int64_t>(word % kClosed); }

// A remembered miss is the top of the chunk's hash over a time, in microseconds.
constexpr uint64_t kTimeMask = (uint64_t{1} << 45) - 1;
constexpr uint64_t kMissesInSet = kUnit / sizeof(Word);

// Fewer say too little about how long a pass is. A chunk's second in one round shows a whole pass.
constexpr int64_t kFewestReturns = 16, kWorthOfSecondReturn = 8;

// Its chunk follows it.
struct alignas(kUnit) Entry {
  static constexpr int32_t kFilled = -1, kGivenUp = 0;

  ChunkKey key;
  int64_t units, next;
  std::atomic<int64_t> used_at;
  std::atomic<int32_t> filler;  // a process, or one of the two above

  uint8_t* chunk() { return reinterpret_cast<uint8_t*>(this + 1); }
};
static_assert(sizeof(Entry) == kUnit);

int64_t units_for(int64_t size) { return 1 + ceil_div(size, kUnit); }

int64_t microseconds() {
  return std::chrono::steady_clock::now().time_since_epoch() / std::chrono::microseconds(1);
}

// A number that was given to a new process only delays the taking over.
bool is_dead(int32_t process) { return kill(process, 0) && errno == ESRCH; }

// The start of the mapping, which begins as zeros.
struct Header {
  // A process over the number of its leases. Any process may take one that counts none.
  struct alignas(kUnit) Holders : Word {};

  // Constant once another process can see them.
  int64_t bytes, made_at;
  uint64_t id_space;

  alignas(kUnit) Word state;
  alignas(kUnit) std::atomic<int64_t> started_at, horizon, returns, returned_bytes, new_bytes;
  Holders holders[509];
};

// Owns the descriptor of a memory file. A forked child may close what it inherited and reuse the
// number, so each use checks the inode.
class MemoryFile {
 public:
  explicit MemoryFile(int descriptor) : descriptor_(descriptor), inode_(get_inode()) {}
  MemoryFile(const MemoryFile&) = delete;
  ~MemoryFile() {
    if (get_descriptor() >= 0) close(descriptor_);
  }

  int get_descriptor() const { return inode_ && get_inode() == inode_ ? descriptor_ : -1; }

 private:
  std::optional<int64_t> get_inode() const {
    const auto status = descriptor_ < 0 ? std::nullopt : status_of(descriptor_);
    return status ? std::optional(status->inode) : std::nullopt;
  }

  const int descriptor_;
  const std::optional<int64_t> inode_;
};

}  // namespace

// One process's view of the mapping.
struct Arena {
  // The mapping is anonymous if `descriptor` is -1.
  Arena(int64_t bytes, int descriptor)
      : file(descriptor),
        units(bytes / kUnit),
        bucket_count(std::bit_ceil<uint64_t>(std::max<int64_t>(bytes / (8 * kKiB), 512))),
        miss_count(std::max<uint64_t>(4 * bucket_count, 16 * 1024)),
        table_bytes(sizeof(Header) + (bucket_count + miss_count) * sizeof(Word)),
        mapping(static_cast<uint8_t*>(map_shared(table_bytes + units * kUnit, descriptor))) {
    if (!mapping || header().state) return;
    header().bytes = bytes;
    header().made_at = microseconds();
    header().id_space = process_id_space();
    header().state = pack(0, 1);
  }
  Arena(const Arena&) = delete;
  ~Arena() {
    if (mapping) munmap(mapping, table_bytes + units * kUnit);
  }

  Header& header() const { return *reinterpret_cast<Header*>(mapping); }
  Word* buckets() const { return reinterpret_cast<Word*>(mapping + sizeof(Header)); }
  Word& bucket(uint64_t hash) const { return buckets()[hash & (bucket_count - 1)]; }
  std::span<Word> misses(uint64_t hash) const {
    return {buckets() + bucket_count + (hash * kMissesInSet & (miss_count - 1)), kMissesInSet};
  }
  Entry& entry(int64_t place) const {
    return reinterpret_cast<Entry*>(mapping + table_bytes)[place - 1];
  }

  // What an earlier generation left in a bucket is not there.
  Entry* first_of(uint64_t bucket, uint64_t generation) const {
    return generation_of(bucket) == generation && bucket ? &entry(place_of(bucket)) : nullptr;
  }
  Entry* next_of(const Entry& last) const { return last.next ? &entry(last.next) : nullptr; }
  Entry* search(uint64_t bucket, uint64_t generation, const ChunkKey& key) const {
    Entry* found = first_of(bucket, generation);
    while (found && found->key != key) found = next_of(*found);
    return found;
  }

  // The place of so many fresh units, or 0.
  int64_t append(int64_t wanted) const {
    for (uint64_t state = header().state;;) {
      if (state & kClosed || wanted > units + 1 - place_of(state)) return 0;
      if (header().state.compare_exchange_weak(state, state + wanted)) return place_of(state);
    }
  }

  Word* count_lease(int32_t process) const {
    auto& all = header().holders;
    const uint64_t ours = static_cast<uint64_t>(process) << 32;
    for (size_t i = 0; i < std::size(all); ++i) {
      Word& holders = all[(process + i) % std::size(all)];
      for (uint64_t word = holders; !uint32_t(word) || word >> 32 == ours >> 32;) {
        if (holders.compare_exchange_weak(word, ours + uint32_t(word) + 1)) return &holders;
      }
    }
    return nullptr;
  }

  // A lease is counted before it reads the state. So none that is missed here saw the arena open.
  void open_if_unused(uint64_t closed) const {
    for (Word& holders : header().holders) {
      uint64_t word = holders;
      if (uint32_t(word) && !(is_dead(word >> 32) && holders.compare_exchange_strong(word, 0))) {
        return;
      }
    }
    if (header().state.compare_exchange_strong(closed, pack(generation_of(closed) + 1, 1))) {
      count(counters.cache_renewals, 1);
    }
  }

  // Across PID namespaces, `is_dead` would report live processes as exited.
  bool can_be_shared() const { return mapping && header().id_space == process_id_space(); }

  const MemoryFile file;
  const int64_t units;
  const uint64_t bucket_count, miss_count, table_bytes;
  uint8_t* const mapping;
  static inline std::atomic<uint64_t> made{0};
  const uint64_t serial = ++made;
};

namespace {

// A forked child finds its parent's arena here, whatever locks were held at the time.
std::atomic<Arena*> latest{nullptr};
std::atomic<int64_t> capacity{0};

struct Ownership {
  // Under the lock.
  std::shared_ptr<Arena>& arena() {
    if (!std::exchange(has_inherited, true)) {
      // The parent's owner is abandoned. An arena is therefore allocated by `new`, never by
      // `make_shared`, so that this second owner can delete it.
      Arena* const inherited = latest;
      if (inherited && inherited->can_be_shared()) owned.reset(inherited);
    }
    return owned;
  }

  std::mutex mutex;
  const int32_t process = getpid();
  bool has_inherited = false;
  std::shared_ptr<Arena> owned;
};
PerProcess<Ownership> ownership;

void install_arena(std::shared_ptr<Arena> arena) {
  Ownership& own = ownership.get();
  const std::lock_guard lock(own.mutex);
  own.arena().swap(arena);
  latest = own.owned.get();
  capacity = own.owned ? own.owned->units * kUnit : 0;
}

}  // namespace

void replace_arena(int64_t bytes, bool is_exportable) {
  const int64_t memory = int64_t{sysconf(_SC_PHYS_PAGES)} * sysconf(_SC_PAGESIZE);
  std::unique_ptr<Arena> made;
  for (bytes = std::min({bytes, memory, int64_t{kClosed / 2} * kUnit}); bytes && !made;
       bytes /= 4) {
    const int descriptor = is_exportable ? create_memory_file("h5fast-cache").value_or(-1) : -1;
    made = std::make_unique<Arena>(bytes, descriptor);
    // RLIMIT_FSIZE limits a memory file, but not an anonymous mapping.
    if (!made->mapping && descriptor >= 0) made = std::make_unique<Arena>(bytes, -1);
    if (!made->mapping) made.reset();
  }
  install_arena(std::move(made));
}

int get_arena_descriptor() {
  Ownership& own = ownership.get();
  const std::lock_guard lock(own.mutex);
  return own.arena() ? own.arena()->file.get_descriptor() : -1;
}

bool attach_arena(int descriptor) {
  int64_t bytes = 0;
  if (pread(descriptor, &bytes, sizeof bytes, offsetof(Header, bytes)) != sizeof bytes) {
    close(descriptor);
    return false;
  }
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  auto attached = std::make_unique<Arena>(bytes, descriptor);
  if (!attached->can_be_shared()) return false;
  install_arena(std::move(attached));
  return true;
}

int64_t arena_capacity() { return capacity.load(kRelaxed); }

ArenaLease::ArenaLease() {
  {
    Ownership& own = ownership.get();
    const std::lock_guard lock(own.mutex);
    arena_ = own.arena();
    process_ = own.process;
  }
  if (!arena_) return;
  Word& state = arena_->header().state;
  if (const uint64_t before = state; before & kClosed) arena_->open_if_unused(before);
  if (state & kClosed || !(holders_ = arena_->count_lease(process_))) return;
  const uint64_t counted = state;
  if (counted & kClosed) --*std::exchange(holders_, nullptr);
  generation_ = generation_of(counted);
  now_ = microseconds() - arena_->header().made_at + 1;
}

ArenaLease::~ArenaLease() {
  if (!holders_) return;
  judge();
  --*holders_;
}

uint64_t ArenaLease::generation() const { return arena_->serial << 32 | generation_; }

const uint8_t* ArenaLease::find(const ChunkKey& key) {
  Entry* const found = arena_->search(arena_->bucket(key.hash()), generation_, key);
  if (!found || found->filler != Entry::kFilled) return nullptr;
  horizon_ = std::min(horizon_, found->used_at.load(kRelaxed));
  found->used_at.store(now_, kRelaxed);
  return found->chunk();
}

std::optional<int64_t> ArenaLease::note_miss(uint64_t hash) {
  const std::span<Word> set = arena_->misses(hash);
  const uint64_t noted = (hash & ~kTimeMask) | (now_ & kTimeMask);
  for (Word& each : set) {
    const uint64_t before = each.load(kRelaxed);
    if (before && (before ^ hash) & ~kTimeMask) continue;
    each.store(noted, kRelaxed);
    return before ? std::optional<int64_t>(before & kTimeMask) : std::nullopt;
  }
  // Not the oldest: a pass over more chunks than can be remembered would then never return.
  set[mix(hash, now_) % kMissesInSet].store(noted, kRelaxed);
  return {};
}

bool ArenaLease::promise_room(int64_t size) {
  const int64_t wanted = promised_ + units_for(size);
  if (wanted > arena_->units + 1 - place_of(arena_->header().state.load(kRelaxed))) return false;
  promised_ = wanted;
  return true;
}

void ArenaLease::turn_away(int64_t size, std::optional<int64_t> missed_before) {
  if (units_for(size) > arena_->units) return;  // emptying the arena would not help
  (missed_before ? returned_bytes_ : new_bytes_) += size;
  if (!missed_before) return;
  const Header& round = arena_->header();
  returns_ += round.returns && *missed_before >= round.started_at ? kWorthOfSecondReturn : 1;
  horizon_ = std::min(horizon_, *missed_before);
}

// The entry is listed before it is filled, so that workers which want it at once add it once.
uint8_t* ArenaLease::claim(const ChunkKey& key, int64_t size) {
  const int64_t units = units_for(size);
  promised_ -= units;
  Word& bucket = arena_->bucket(key.hash());
  int64_t place = 0;
  for (uint64_t first = bucket;;) {
    if (Entry* const found = arena_->search(first, generation_, key)) {
      int32_t filler = found->filler;
      const bool is_free = filler == Entry::kGivenUp || (filler > 0 && is_dead(filler));
      const bool is_ours = is_free && found->units == units &&
                           found->filler.compare_exchange_strong(filler, process_);
      return is_ours ? found->chunk() : nullptr;
    }
    if (!place && !(place = arena_->append(units))) return nullptr;
    const int64_t next = arena_->first_of(first, generation_) ? place_of(first) : 0;
    Entry* const made = new (&arena_->entry(place)) Entry{key, units, next, now_, process_};
    if (bucket.compare_exchange_strong(first, pack(generation_, place))) {
      return made->chunk();
    }
  }
}

void ArenaLease::end_claim(uint8_t* memory, bool filled) {
  reinterpret_cast<Entry*>(memory)[-1].filler = filled ? Entry::kFilled : Entry::kGivenUp;
  if (filled) count(counters.chunks_kept, 1);
}

// The round's figures are only advice, so it does no harm if threads mix them up.
void ArenaLease::judge() {
  Header& round = arena_->header();
  if (new_bytes_) round.new_bytes += new_bytes_;
  // A round starts with its first return: earlier hits say nothing about what the program wants
  // now.
  if (!returns_ && !round.returns) return;
  if (returns_ && round.returns.fetch_add(returns_) == 0) {
    round.started_at = now_;
    round.horizon = horizon_;
  }
  for (int64_t old = round.horizon; horizon_ < old;) {
    if (round.horizon.compare_exchange_weak(old, horizon_)) break;
  }
  if (!returns_) return;

  // It lasts a quarter of what has yet to return, so that even a small share is hit in it.
  const int64_t bytes = arena_->units * kUnit;
  const int64_t enough = std::clamp(round.new_bytes / 4, bytes / 8, 4 * bytes);
  if ((round.returned_bytes += returned_bytes_) < enough || round.returns < kFewestReturns) return;
  const int64_t horizon = round.horizon;
  const int64_t returned = round.returned_bytes.exchange(0);
  if (returned < enough) return;
  round.returns = 0;
  round.new_bytes = std::max<int64_t>(round.new_bytes - returned, 0);

  int64_t fresh = 0;
  for (const Word& bucket : std::span(arena_->buckets(), arena_->bucket_count)) {
    for (Entry* each = arena_->first_of(bucket, generation_); each; each = arena_->next_of(*each)) {
      if (each->used_at.load(kRelaxed) >= horizon) fresh += each->units;
    }
  }
  if (4 * fresh < 3 * (place_of(round.state) - 1) && generation_ < kLastGeneration) {
    round.new_bytes = 0;
    round.state |= kClosed;
  }
}

}  // namespace h5fast
