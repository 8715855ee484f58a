// Records the byte ranges that HDF5 reads through one copy of its default file driver.
//
// An index is a function of those bytes. So a copy of a file that has the same bytes there is
// described by the same index: see `MetadataExtent` in storage/local.h. h5py's lock guards this.
#pragma once

#include <libdeflate.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "base/system.h"
#include "storage/local.h"

namespace h5fast::read_trace {

// Mirrors `_TRACED_READ` in `_hdf5/tracing.py`.
struct TracedRead {
  int64_t inode, mtime_seconds;  // an inode is unique only within one file system
  MetadataExtent extent;
};

// Two adjacent members of HDF5's `H5FD_class_t`.
struct Callbacks {
  int (*get_handle)(void* file, int64_t access_list, void** handle);
  int (*read)(void* file, int type, int64_t transfer_list, uint64_t offset, size_t size, void* to);
};

inline Callbacks original;
inline std::vector<TracedRead> reads;

inline int read_and_record(void* file, int type, int64_t transfer_list, uint64_t offset,
                           size_t size, void* to) try {
  if (original.read(file, type, transfer_list, offset, size, to) < 0) return -1;
  if (offset + size <= kHeaderBytes) return 0;  // `header_hash` covers it
  void* descriptor = nullptr;
  if (original.get_handle(file, 0, &descriptor) < 0) return -1;
  const std::optional<FileStatus> status = status_of(*static_cast<int*>(descriptor));
  if (!status) return -1;
  // HDF5 pads a read past the end of the file with zeros.
  const uint64_t end = std::min<uint64_t>(offset + size, status->size);
  for (uint64_t start = offset; start < end; start += kMaxMetadataExtentBytes) {
    const auto length = static_cast<uint32_t>(std::min(end - start, kMaxMetadataExtentBytes));
    const uint32_t crc = libdeflate_crc32(0, static_cast<uint8_t*>(to) + (start - offset), length);
    reads.push_back({status->inode, status->mtime.tv_sec, {start, length, crc}});
  }
  return 0;
} catch (const std::bad_alloc&) {
  return -1;
}

// `address` is that of `get_handle` in a registered copy of the default driver.
inline void install(uintptr_t address) {
  auto& callbacks = *reinterpret_cast<Callbacks*>(address);
  original = callbacks;
  callbacks.read = &read_and_record;
}

inline std::vector<TracedRead> take() { return std::exchange(reads, {}); }

}  // namespace h5fast::read_trace
