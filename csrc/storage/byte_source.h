// Where bytes come from. Tasks know storage only through the two classes here.
//
// An index numbers its *files*, and a task opens one of them as a *byte source*, from which it
// reads *extents*. A file can change while it is read, so a source has a *version*: bytes can be
// trusted only if `version` succeeds after they were read, and a decoded chunk is cached under it.
//
// Any number of threads may use a source at once, and a task holds one source at most. Failures are
// Faults without a place, which the task adds.
//
// A new kind of storage implements both classes, as local.h and remote.h do, and is bound in
// python/module.cpp.
#pragma once

#include <atomic>
#include <string>

#include "base/bytes.h"

namespace h5fast {

struct Extent {
  uint64_t offset, size;
  uint8_t* to;
};

class ByteSource {
 public:
  virtual ~ByteSource() = default;

  virtual uint64_t size() const = 0;

  // Throws unless this is still the file that the index describes. Two sources, of any indexes,
  // have the same version only if they hold the same bytes.
  virtual uint64_t version() const = 0;

  // What `version` last returned. It does not ask storage. With 0, no chunk is cached.
  virtual uint64_t last_version() const = 0;

  // Fills every extent, in any order, or throws. They lie within `size`.
  virtual void read(std::span<const Extent> extents) const = 0;

  // All of its bytes, if they can be decoded where they lie.
  virtual Bytes in_memory() const { return {}; }
};

// How a kind of storage is best read. Jobs are planned by them before any file is open.
struct ReadHints {
  uint64_t gap;       // reading this many bytes for nothing costs about as much as another read
  uint64_t largest;   // neighbours are merged into reads of at most this size
  int64_t in_flight;  // the most reads that should wait at once, when it is slow
  // Every read waits long, but the extents of one wait side by side.
  bool is_remote = false;
};

class Files {
 public:
  explicit Files(ReadHints hints) : hints(hints) {}
  virtual ~Files() = default;

  virtual std::shared_ptr<const ByteSource> open(int64_t file) = 0;

  // The same, for a task that makes many short reads while other threads do too.
  virtual std::shared_ptr<const ByteSource> open_for_short_reads(int64_t file) {
    return open(file);
  }

  // The whole files, of which these may hold only some chunks.
  virtual Files& home() { return *this; }

  // For errors.
  virtual std::string path(int64_t file) const = 0;

  const ReadHints hints;
  // Whether the latest job had to wait for storage: see pace.h.
  std::atomic<bool> slow{false};
  // Whether streams gain by many reads in flight: see climb.h.
  std::atomic<bool> streams_gain{false};
};

}  // namespace h5fast
