// Collects what HDF5 reports about a dataset's chunks, with no Python for each.
//
// HDF5 *walks* its index of chunks on one thread, which for many small chunks takes as long as
// several threads need to decode them. So the table can be *lent* to a job that reads while it
// fills. Once lent, it never moves, and the job hears only of entries that are complete.
#pragma once

#include <algorithm>
#include <utility>

#include "run/job.h"

namespace h5fast {

struct ChunkList {
  ChunkList(std::vector<uint64_t> shape_in, std::vector<uint64_t> chunk_in, uint64_t most,
            uint64_t expected)
      : shape(std::move(shape_in)), chunk(std::move(chunk_in)), most_chunks(most) {
    require(shape.size() == chunk.size() && !std::ranges::count(chunk, 0u), "wrong chunk shape");
    entries.reserve(expected);
  }

  std::vector<uint64_t> shape, chunk;
  uint64_t most_chunks;
  std::vector<ChunkEntry> entries;

  // A job that uses `entries` where they lie, and needs as many as were reserved. It is told of
  // them as long as they come in order, with no gap.
  Job* reader = nullptr;
  bool is_lent = false, reader_has_all = false;
  bool lacked_memory = false;  // which is then why the walk failed

  // Has the signature of HDF5's H5D_chunk_iter_op_t: 0 goes on, and -1 makes the walk fail.
  static int add(const uint64_t* corner, unsigned mask, uint64_t offset, uint64_t size,
                 void* self) noexcept {
    ChunkList& list = *static_cast<ChunkList*>(self);
    if (list.most_chunks-- == 0 || size > kMostChunkBytes) return -1;
    uint64_t number = 0;
    for (size_t k = 0; k < list.shape.size(); ++k) {
      const uint64_t length = list.shape[k], side = list.chunk[k];
      if (corner[k] >= length) return 0;  // `write_direct_chunk` can store one there
      if (length > side) number = number * ((length - 1) / side + 1) + corner[k] / side;
    }
    // Growing would move the entries from under the job. Only a damaged index lists so many.
    if (list.is_lent && list.entries.size() == list.entries.capacity()) return -1;
    if (number != list.entries.size()) list.reader = nullptr;
    try {
      list.entries.push_back({static_cast<int64_t>(number), offset, uint32_t(size), mask});
      if (list.reader) list.tell_reader();
    } catch (const std::bad_alloc&) {
      list.lacked_memory = true;
      return -1;
    }
    return 0;
  }

 private:
  void tell_reader() {
    if (entries.size() == entries.capacity()) {
      std::exchange(reader, nullptr)->listed(Job::kAllListed);
      reader_has_all = true;
    } else if (entries.size() % 1024 == 0) {
      reader->listed(std::ssize(entries));
    }
  }
};

}  // namespace h5fast
