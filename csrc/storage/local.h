// Files that the operating system can open, read with `pread`. They are never mapped: a file that
// is cut short would kill the process.
//
// An index is only right for the files that it was made from. A file's *entry* holds what survives
// a move to another folder or machine: size, mtime and a hash of its first bytes. What this process
// has *seen* of it adds the inode and the ctime. Another ctime can mean a copy, a chmod, or a
// rewrite that kept the mtime. The index is then still valid if the file's *metadata extents*, the
// bytes that HDF5 read to make the index, are unchanged. Without a record of those, the file is
// reported as kUnverified.
//
// A file's version is a hash of its entry, path, inode and ctime. Clocks are coarse, so a file that
// was *young* when it was indexed may have changed again with no trace. Its version holds the time
// of the indexing too, which keeps other indexes from finding its chunks.
//
// An index can name more files than a process may have open, so only those used last stay open.
#pragma once

#include "storage/listed.h"

namespace h5fast {

// These three mirror the NumPy records of `_model/index.py`.
struct FileSeen {
  // Each is 0 while it is unknown. A negative `ctime_ns` accepts any ctime up to its magnitude.
  int64_t inode, ctime_ns;
};

struct MetadataExtent {
  uint64_t offset;
  uint32_t size, crc32;
};

// One file's rows in the table of extents. `end` is negative if they were not recorded.
struct ExtentRange {
  int64_t begin, end;
};

constexpr uint64_t kMaxMetadataExtentBytes = kMiB;

class LocalFiles final : public ListedFiles {
 public:
  // `seen` is updated as files are used.
  LocalFiles(std::string folder, Bytes paths, std::span<const FileEntry> entries,
             std::span<FileSeen> seen, int64_t indexed_ns);
  ~LocalFiles() override { close(); }

  // Call it before any file is opened. `ranges` has one record for each file.
  void set_metadata_extents(std::span<const ExtentRange> ranges,
                            std::span<const MetadataExtent> extents);

  // Closes its idle descriptors. They are opened again when needed.
  void close();

  std::shared_ptr<const ByteSource> open(int64_t file) override { return open(file, 0); }
  std::shared_ptr<const ByteSource> open_for_short_reads(int64_t file) override;

 private:
  std::shared_ptr<const ByteSource> open(int64_t file, int64_t copy);

  const std::span<FileSeen> seen_;
  const int64_t indexed_ns_;
  std::span<const ExtentRange> extent_ranges_;
  std::span<const MetadataExtent> extents_;
};

// For tests: troubles that every `pread` then meets.
inline struct InjectedFaults {
  std::atomic<int64_t> delay_us{0}, most_bytes{0}, error_every{1};
  std::atomic<int> error_number{0};
  std::atomic<bool> readers_collide{false};  // several at once get fewer bytes a second than one
  bool any() const { return delay_us || most_bytes || error_number; }
} injected;

}  // namespace h5fast
