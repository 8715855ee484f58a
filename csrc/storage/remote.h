// Files whose bytes only Python can get: objects in a store, and file objects.
//
// The core's threads never take the GIL. So a task that needs bytes leaves an *order* in the
// process's *mailbox*, and sleeps. A Python thread takes the orders, and fills their extents or
// fails them. It answers for the version: what it delivers is from the file that the order names.
//
// A task whose job has stopped *withdraws* its order, after which nothing is written to the
// extents. Ending a job therefore never waits for Python or for a network.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <vector>

#include "storage/listed.h"

namespace h5fast {

class Order {
 public:
  Order(int64_t owner, std::string path, FileEntry file, std::span<const Extent> extents);

  // Delivers the part of an extent that starts at `offset` in the file. Each byte comes once.
  void fill(size_t extent, uint64_t offset, Bytes bytes);
  void fail(int error_number, const std::string& cause);
  bool is_open() const { return is_open_; }

  // Returns once every extent is filled, or throws.
  void wait();

  const int64_t owner;
  const std::string path;
  const FileEntry file;
  const std::vector<Extent> extents;

 private:
  std::mutex mutex_;
  std::condition_variable closed_;
  std::atomic<bool> is_open_{true};
  uint64_t missing_ = 0;
  std::optional<Fault> fault_;
};

namespace mailbox {

// It can be read when there are orders to take. A forked child has another.
int descriptor();
std::vector<std::shared_ptr<Order>> take();

}  // namespace mailbox

class RemoteFiles final : public ListedFiles {
 public:
  // `owner` is Python's number for these files. `access` tells them from files of the same names
  // elsewhere, in every process. With `contents` for each file, nothing is ordered.
  RemoteFiles(std::string folder, Bytes paths, std::span<const FileEntry> entries, int64_t owner,
              uint64_t access, std::vector<Bytes> contents);

  std::shared_ptr<const ByteSource> open(int64_t file) override;

 private:
  const int64_t owner_;
  const uint64_t access_;
  const std::vector<Bytes> contents_;
};

}  // namespace h5fast
