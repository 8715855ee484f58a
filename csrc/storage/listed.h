// Files that the tables of an index name. The tables are viewed, and checked as they are used.
#pragma once

#include "base/errors.h"
#include "storage/byte_source.h"

namespace h5fast {

// Mirrors the NumPy record of `_model/index.py`.
struct FileEntry {
  int64_t path_begin, path_end;
  int64_t size, mtime_ns;  // a remote file has a hash of its version for the latter
  int64_t header_hash;     // CRC-32 of the first kHeaderBytes
};

constexpr size_t kHeaderBytes = 4096;

class ListedFiles : public Files {
 public:
  // Paths that are neither absolute nor URLs start at `folder`.
  ListedFiles(ReadHints hints, std::string folder, Bytes paths, std::span<const FileEntry> entries)
      : Files(hints), folder_(std::move(folder)), paths_(paths), entries_(entries) {}

  std::string path(int64_t file) const override {
    const FileEntry checked = entry(file);
    const std::string path(paths_.begin() + checked.path_begin, paths_.begin() + checked.path_end);
    if (folder_.empty() || path[0] == '/' || (hints.is_remote && is_url(path))) return path;
    return folder_ + (folder_.ends_with('/') ? "" : "/") + path;
  }

 protected:
  FileEntry entry(int64_t file) const {
    require(file >= 0 && file < std::ssize(entries_), "the index is damaged");
    const FileEntry entry = entries_[file];
    require(entry.size >= 0 && entry.path_begin >= 0 && entry.path_begin < entry.path_end &&
                entry.path_end <= std::ssize(paths_),
            "the index is damaged");
    return entry;
  }

 private:
  static bool is_url(const std::string& path) {
    const size_t scheme_end = path.find("://");
    return scheme_end != path.npos && scheme_end < path.find('/');
  }

  const std::string folder_;
  const Bytes paths_;
  const std::span<const FileEntry> entries_;
};

}  // namespace h5fast
