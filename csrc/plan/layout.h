// Where a dataset's bytes are.
//
// An *index* describes one or more *parts*, joined on axis 0. A part is one HDF5 dataset. It is cut
// into a grid of equal *chunks*, numbered in C order; those at an edge reach past the part. A
// contiguous part has no chunks in the file, so it is given some: stretches of consecutive bytes.
//
// The tables of parts and chunks may come straight from a saved index of any size. So they are not
// checked up front: each entry is checked when it is used.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "base/bytes.h"
#include "codecs/pipeline.h"
#include "plan/fixups.h"

namespace h5fast {

constexpr int kMostAxes = 32;
constexpr int64_t kMostChunkBytes = (int64_t{1} << 32) - 1;

// These two mirror the NumPy records of `_model/index.py`.
struct ChunkEntry {
  int64_t number;  // a part's entries are sorted by it; an absent chunk reads as the fill value
  uint64_t offset;
  uint32_t size;
  uint32_t mask;
};

struct PartEntry {
  int64_t end_row;
  int64_t file;
  int64_t origin;  // the file in which `name` leads to this part: another one, if it is a link
  int64_t name_begin, name_end;
  int64_t layout;
  int64_t first_chunk, chunk_count;
  int64_t offset;  // of a contiguous part, or -1 if it was never written
};

// How a file writes its heap of variable-length values: see heap/collection.h.
struct HeapFormat {
  int64_t base = 0;  // where addresses count from: the end of the user block
  int address_bytes = 0, size_bytes = 0;
};

// What variable-length values are made of. The elements in chunks are then references to them.
struct Items {
  int64_t size = 0;  // 0 if the values have a fixed size
  bool are_characters = false;
};

// What parts that were created alike have in common.
struct Layout {
  bool native = true;  // the others are left out of a job
  bool contiguous = false;
  std::vector<int64_t> chunk;
  Pipeline pipeline;
  std::vector<uint8_t> fill;  // one element, or empty for zeros
  std::vector<Fixup> fixups;
  HeapFormat heap;

  // Set by Index.
  std::vector<int64_t> stride;  // bytes between neighbours in a chunk, on each axis
  int64_t chunk_bytes = 0;
  uint64_t hash = 0;  // of the filters, and of the shapes of a chunk and a row
};

struct Index;

// A checked PartEntry.
struct Part {
  const Index* index;
  const Layout* layout;
  int64_t ordinal;  // its place among the parts
  int64_t first_row, rows, file, origin, offset;
  std::span<const ChunkEntry> chunks;

  int64_t length(int axis) const;
  int64_t grid(int axis) const { return ceil_div(length(axis), layout->chunk[axis]); }

  // False if the chunk was never written.
  bool find(int64_t number, ChunkEntry& entry) const;

  // The coordinates of a chunk's first element, in this part.
  std::vector<int64_t> corner(int64_t number) const;

  // How many of a chunk's first bytes hold its elements inside the part. Some writers store no
  // more.
  int64_t bytes_inside(int64_t number) const;

  std::string name() const;
};

class Files;

struct Index {
  Index(std::vector<int64_t> shape, int64_t item_size, std::vector<Layout> layouts,
        std::span<const PartEntry> parts, std::span<const ChunkEntry> chunks, Bytes names,
        std::shared_ptr<Files> files, Items items = {});

  int rank() const { return static_cast<int>(shape.size()); }
  Part part(int64_t ordinal) const;
  Part part_with_row(int64_t row) const;

  const uint64_t id;  // never reused in a process
  const std::vector<int64_t> shape;
  const int64_t item_size;
  const Items items;
  std::vector<Layout> layouts;
  const std::span<const PartEntry> parts;
  const std::span<const ChunkEntry> chunks;
  const Bytes names;
  const std::shared_ptr<Files> files;
  // When the handle that reads through it was opened; 0 if there is no handle. See chunk_cache.h.
  std::atomic<int64_t> opened_ns{0};
};

inline int64_t Part::length(int axis) const { return axis ? index->shape[axis] : rows; }

}  // namespace h5fast
