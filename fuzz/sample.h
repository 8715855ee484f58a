// A made-up index of several parts, in a file in memory, whose every byte is known.
#pragma once

#include <libdeflate.h>
#include <sys/stat.h>

#include <string>
#include <vector>

#include "harness.h"
#include "plan/layout.h"
#include "storage/local.h"
#include "storage/remote.h"

namespace h5fast::fuzz {

using Point = std::vector<int64_t>;

// Calls `visit` with each point below `limits`, in C order.
template <class Visit>
void for_each_point(const Point& limits, Visit&& visit) {
  if (std::count(limits.begin(), limits.end(), 0)) return;
  Point point(limits.size());
  for (size_t k = 1; k > 0;) {
    visit(point);
    for (k = limits.size(); k > 0 && ++point[k - 1] == limits[k - 1];) point[--k] = 0;
  }
}

class Sample {
 public:
  Sample(const Point& row_shape, int64_t item_size) : item_size(item_size), shape{0} {
    shape.insert(shape.end(), row_shape.begin(), row_shape.end());
  }
  Sample(const Sample&) = delete;
  ~Sample() { close(descriptor_); }

  // Chunks that `choices` picks are never written, or skip some filters.
  void add_part(int64_t rows, const Layout& layout, const std::vector<Filter>& filters,
                Choices& choices) {
    Point extent = shape, grid = shape;
    extent[0] = rows;
    const size_t first_byte = values.size();
    values.resize(first_byte + rows * row_bytes());
    for (size_t i = first_byte; i < values.size(); ++i) values[i] = (i * 0x9e3779b1) >> 20;
    PartEntry part{shape[0] += rows, 0, 0, 0, 0, std::ssize(layouts), std::ssize(chunks), 0, -1};
    layouts.push_back(layout);
    if (layout.contiguous) {
      part.offset = std::ssize(stored_);
      stored_.insert(stored_.end(), values.begin() + first_byte, values.end());
    } else {
      layouts.back().pipeline = Pipeline(filters);
      for (size_t k = 0; k < grid.size(); ++k) grid[k] = ceil_div(extent[k], layout.chunk[k]);
      int64_t number = 0;
      for_each_point(grid, [&](const Point& cell) {
        const bool absent = choices.one_in(8);
        const auto plain = cut_chunk(&values[first_byte], extent, layout, cell, absent);
        if (!absent) store(number, plain, filters, choices.one_in(4) ? choices.below(8) : 0);
        if (choices.one_in(64)) stored_.resize(stored_.size() + 9 * kKiB);
        ++number;
      });
      part.chunk_count = std::ssize(chunks) - part.first_chunk;
    }
    parts.push_back(part);
  }

  // Writes the file. The index points into the tables.
  std::unique_ptr<Index> open() {
    descriptor_ = memfd_create("sample", 0);
    struct stat status;
    expect(write(descriptor_, stored_.data(), stored_.size()) == std::ssize(stored_) &&
               fstat(descriptor_, &status) == 0,
           "the sample can be written");
    const std::string path = "/proc/self/fd/" + std::to_string(descriptor_);
    path_.assign(path.begin(), path.end());
    file_ = {0, std::ssize(path), status.st_size,
             status.st_mtim.tv_sec * 1'000'000'000 + status.st_mtim.tv_nsec,
             libdeflate_crc32(0, stored_.data(), std::min(stored_.size(), kHeaderBytes))};
    auto index =
        std::make_unique<Index>(shape, item_size, layouts, parts, chunks, Bytes(),
                                std::make_shared<LocalFiles>("/", path_, std::span(&file_, 1),
                                                             std::span(&seen_, 1), ++indexes_));
    index->opened_ns = indexes_;
    return index;
  }

  // The same, once it is open, as a remote file whose orders name this sample as their owner.
  std::unique_ptr<Index> open_remote() const {
    const auto files = std::make_shared<RemoteFiles>(
        "", path_, std::span(&file_, 1), reinterpret_cast<intptr_t>(this), 0, std::vector<Bytes>());
    return std::make_unique<Index>(shape, item_size, layouts, parts, chunks, Bytes(), files);
  }

  Bytes stored() const { return stored_; }

  int64_t row_bytes() const {
    int64_t bytes = item_size;
    for (size_t k = 1; k < shape.size(); ++k) bytes *= shape[k];
    return bytes;
  }

  const int64_t item_size;
  Point shape;
  std::vector<uint8_t> values;  // what reading all of it gives, before any fixup
  std::vector<Layout> layouts;
  std::vector<PartEntry> parts;
  std::vector<ChunkEntry> chunks;

 private:
  std::vector<uint8_t> cut_chunk(uint8_t* part, const Point& extent, const Layout& layout,
                                 const Point& cell, bool absent) const {
    std::vector<uint8_t> plain;
    for_each_point(layout.chunk, [&](const Point& within) {
      int64_t element = 0;
      for (size_t k = 0; k < cell.size(); ++k) {
        const int64_t position = cell[k] * layout.chunk[k] + within[k];
        if (position >= extent[k]) return plain.resize(plain.size() + item_size, 0xee);
        element = element * extent[k] + position;
      }
      uint8_t* value = part + element * item_size;
      if (absent) {
        for (int64_t b = 0; b < item_size; ++b) value[b] = layout.fill.empty() ? 0 : layout.fill[b];
      }
      plain.insert(plain.end(), value, value + item_size);
    });
    return plain;
  }

  void store(int64_t number, Bytes plain, const std::vector<Filter>& filters, uint32_t mask) {
    std::vector<Filter> applied;
    for (size_t i = 0; i < filters.size(); ++i) {
      if (!(mask >> i & 1)) applied.push_back(filters[i]);
    }
    const std::vector<uint8_t> bytes = Pipeline(applied).encode(plain);
    chunks.push_back({number, stored_.size(), static_cast<uint32_t>(bytes.size()), mask});
    stored_.insert(stored_.end(), bytes.begin(), bytes.end());
  }

  std::vector<uint8_t> stored_{0}, path_;
  FileEntry file_{};
  FileSeen seen_{};
  int descriptor_ = -1;
  static inline int64_t indexes_ = 0;  // stands for the time, at which every file is young
};

}  // namespace h5fast::fuzz
