// One task: a stretch of a plan's chunks, from storage into the result, on one thread.
//
// Its steps are in fetch.h, decode.h and deliver.h. It first sorts its chunks out:
//
//   never written    the fill value is scattered.
//   in the cache     it is scattered.
//   stored raw       unless it is to be cached, only the wanted bytes are read, long lines straight
//                    into the result.
//   otherwise        neighbours are read together; each is decoded and scattered while it is still
//                    in the CPU's cache.
//
// A task that returns has checked its file's version after its last read or hit, so what it
// delivered came from the file that the index describes.
#pragma once

#include <functional>

#include "base/errors.h"
#include "plan/partition.h"
#include "run/chunk_cache.h"
#include "storage/pace.h"

namespace h5fast {

struct TaskContext {
  chunk_cache::Policy caching;
  StoragePace& pace;
  // If set, it takes each bad chunk's fault and the task goes on.
  std::function<void(Fault&&)> collect;
  // If set, a task calls it once it knows that it has chunks to decode.
  std::function<void()> before_decoding = nullptr;
};

// Reads chunks `first` to `last` of the plan. A Fault that it throws says where it happened.
// `shares_short_reads` says that the plan is many short reads, and that other tasks have some.
void run_task(const Plan& plan, int64_t first, int64_t last, bool shares_short_reads,
              const TaskContext& context);

}  // namespace h5fast
