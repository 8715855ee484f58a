// Stored bytes that are in memory already, as when h5py fetched a few chunks of a large dataset.
//
// Every file number leads to the same bytes, and chunk offsets point into them. The bytes must
// outlive this, and not change while a job reads them.
#pragma once

#include "storage/byte_source.h"

namespace h5fast {

class MemoryFiles final : public Files, ByteSource {
 public:
  // Errors name the files of `origin`, where the bytes came from. Merging is free.
  MemoryFiles(Bytes bytes, Files& origin)
      : Files({kMiB, INT64_MAX, 1}), bytes_(bytes), origin_(origin) {}

  std::shared_ptr<const ByteSource> open(int64_t) override {
    return {std::shared_ptr<void>(), static_cast<ByteSource*>(this)};
  }
  Files& home() override { return origin_; }
  std::string path(int64_t file) const override { return origin_.path(file); }

 private:
  uint64_t size() const override { return bytes_.size(); }
  uint64_t version() const override { return 0; }
  uint64_t last_version() const override { return 0; }
  Bytes in_memory() const override { return bytes_; }
  void read(std::span<const Extent> extents) const override {
    for (const Extent& each : extents) std::memcpy(each.to, bytes_.data() + each.offset, each.size);
  }

  const Bytes bytes_;
  Files& origin_;
};

}  // namespace h5fast
