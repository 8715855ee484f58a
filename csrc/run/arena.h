// Chunks that a process shares with its children, in one mapping that has no lock.
//
// The *arena* only grows: an *entry* is appended, listed in a hash table, filled, and from then on
// never changes. A full arena turns chunks away, so shuffled passes over more data than it holds
// hit the share that it does hold. It also remembers when it last missed each chunk.
//
// A *return* is a chunk that is turned away and was missed before. Returns are judged in *rounds*.
// A round's *horizon* is the earliest last use of all that came back in it, hits too. An entry that
// was last used before the horizon is *stale*, and if many are, the arena is *closed*. Once nobody
// holds a *lease*, whoever comes next opens it again, empty, as its next *generation*.
//
// Any process may die or stop between any two instructions. Each change that others can see is one
// atomic operation, nobody waits, and what a dead process held is taken over. Pages cost memory
// only once they are touched.
#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "base/bytes.h"
#include "base/hash.h"

namespace h5fast {

// All that decides the decoded bytes of a chunk.
struct ChunkKey {
  uint64_t version;  // of the file
  uint64_t offset;
  uint32_t size, mask;
  uint64_t meaning;  // a hash of its filters and its shape

  bool operator==(const ChunkKey&) const = default;
  uint64_t hash() const { return mix(mix(version ^ meaning, offset), size); }
};

struct Arena;

// Gives this process, and those that it forks from now on, a new arena. It is smaller than `bytes`
// if the machine's memory or the address space is.
void replace_arena(int64_t bytes, bool is_exportable);

// The descriptor with which a spawned child can attach the arena, or -1. The arena owns it.
int get_arena_descriptor();

// As `replace_arena`, with another process's arena. It takes ownership of `descriptor`, and returns
// false if the arena cannot be shared.
bool attach_arena(int descriptor);

int64_t arena_capacity();

// One thread's use of the arena, during which no entry goes away. It should be short.
class ArenaLease {
 public:
  ArenaLease();
  ArenaLease(const ArenaLease&) = delete;
  ~ArenaLease();

  // False while the arena is closed, or if there is none. No other method may then be called.
  explicit operator bool() const { return holders_; }

  // No two generations of any arenas of a process have the same.
  uint64_t generation() const;

  // Null if it is not there.
  const uint8_t* find(const ChunkKey& key);

  // Records a miss, and returns the time of the one before, if that is remembered.
  std::optional<int64_t> note_miss(uint64_t hash);

  // Whether this would fit, after all for which this lease has had a yes.
  bool promise_room(int64_t size);

  void turn_away(int64_t size, std::optional<int64_t> missed_before);

  // Returns the chunk, after calling `fill(memory)` if it is not there yet. Null if there is no
  // room, or if another thread is filling it.
  const uint8_t* add(const ChunkKey& key, int64_t size, auto&& fill) {
    uint8_t* const memory = claim(key, size);
    if (!memory) return find(key);
    try {
      fill(memory);
    } catch (...) {
      end_claim(memory, false);
      throw;
    }
    end_claim(memory, true);
    return memory;
  }

 private:
  uint8_t* claim(const ChunkKey& key, int64_t size);
  void end_claim(uint8_t* memory, bool filled);
  void judge();

  std::shared_ptr<Arena> arena_;
  std::atomic<uint64_t>* holders_ = nullptr;
  int32_t process_ = 0;
  uint64_t generation_ = 0;
  int64_t now_ = 0, promised_ = 0;
  // What it will add to the round:
  int64_t horizon_ = INT64_MAX, returns_ = 0, returned_bytes_ = 0, new_bytes_ = 0;
};

}  // namespace h5fast
