// Decoded chunks that later reads may want, and the rules for which are worth keeping.
//
// The limit is divided between two tiers, and a third holds one chunk more:
//
//   the arena   what is read again, shared with forked processes: see arena.h.
//   recent      this process's latest chunks, so that loops over rows decode each chunk once.
//   last        the last chunk of the latest job, if neither tier took it. One that is larger than
//               the recent tier is kept only for a handle, and only until that is closed.
//
// Filling the arena costs a copy and fresh pages. So a chunk goes there on its second miss, unless
// the cache is *eager* because the user chose its limit. A *sweep* is a long read of ranges, which
// is mostly made once. It must always come twice, and only each task's first chunk is asked about.
//
// A cached chunk never changes, and its key holds the version of its file. What was found can be
// trusted only if the file still has that version afterwards.
//
// A write through a memory map changes raw chunks of a local file, and can keep its version. So
// unless the cache is eager, their keys hold `Index::opened_ns` too.
#pragma once

#include "plan/partition.h"
#include "run/arena.h"

namespace h5fast::chunk_cache {

using Chunk = std::shared_ptr<const uint8_t[]>;

// These two empty it. Processes that were started before keep what they had. With an
// `arena_descriptor`, this process shares the arena of the process that exported it.
void set_limit(int64_t bytes, bool eager, int arena_descriptor = -1);
void clear();
int64_t limit();

// Drops the last chunk if it is from `files` and larger than the recent tier.
void release_large_chunk(const Files& files);

ChunkKey key_of(const Part& part, const ChunkEntry& chunk, uint64_t version);

// Whether chunks that are stored raw are kept, though the page cache has them too.
bool keeps_raw(const Index& index);

// How one job uses the cache. The default is not at all.
struct Policy {
  static Policy of(std::span<const Request> requests, std::span<const Plan> plans);

  bool is_on = false, is_sweep = false, is_whole = false, uses_arena = false;
  bool is_small = false;     // all its chunks are worth a place among the recent
  bool is_moderate = false;  // those are of which it wants only a part
  const Plan* last = nullptr;
};

// Where a chunk that was missed should go. If the arena takes it, no other tier does.
struct Keep {
  bool in_arena = false, as_recent = false, as_last = false;
  const Files* files = nullptr;  // set with `as_last`
  explicit operator bool() const { return in_arena || as_recent || as_last; }
};

// One thread's use of the cache, for one task or row. The chunks that it finds last as long as it.
class Visit {
 public:
  // Looks in every tier. Null if it is not there.
  Chunk find(const ChunkKey& key);

  // As `find`, for chunk `step` of a job's plan. For one that is not there, it also sets `keep`.
  Chunk find(const ChunkKey& key, const Policy& policy, const Plan& plan, int64_t step, Keep& keep);

  // Calls `fill(memory)` and returns the chunk; or null, if it found no place after all.
  Chunk add(const ChunkKey& key, int64_t size, Keep keep, auto&& fill) {
    if (keep.in_arena) {
      if (const uint8_t* const added = lease_->add(key, size, fill)) return unowned(added);
    }
    if (!keep.as_recent && !keep.as_last) return nullptr;
    const std::shared_ptr<uint8_t[]> memory = allocate(size);
    if (!memory) return nullptr;
    fill(memory.get());
    add_private(key, memory, size, keep);
    return memory;
  }

 private:
  static Chunk unowned(const uint8_t* chunk) { return {Chunk(), chunk}; }
  static std::shared_ptr<uint8_t[]> allocate(int64_t size);
  static void add_private(const ChunkKey& key, Chunk chunk, int64_t size, Keep keep);
  ArenaLease& lease() { return lease_ ? *lease_ : lease_.emplace(); }

  std::optional<ArenaLease> lease_;
  std::optional<bool> sweep_came_before_;
};

}  // namespace h5fast::chunk_cache
