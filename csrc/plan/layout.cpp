#include "plan/layout.h"

#include <algorithm>
#include <atomic>

#include "base/errors.h"
#include "base/hash.h"

namespace h5fast {
namespace {

std::atomic<uint64_t> next_index_id{1};

void require_sound(bool holds) { require(holds, "the index is damaged"); }

// One row, or part of one, if that is large; otherwise as many rows as make about 2 MiB.
std::vector<int64_t> made_up_chunk(const std::vector<int64_t>& shape, int64_t item_size) {
  std::vector<int64_t> chunk(shape.size());
  int64_t room = std::max<int64_t>(2 * kMiB / item_size, 1);
  for (size_t k = shape.size(); k-- > 0;) {
    chunk[k] = k ? std::clamp<int64_t>(shape[k], 1, room) : room;
    room = chunk[k] < shape[k] ? 1 : room / chunk[k];
  }
  return chunk;
}

void complete(Layout& layout, const std::vector<int64_t>& shape, int64_t item_size) {
  if (layout.contiguous) {
    require(layout.pipeline.skips_all(0), "a contiguous layout has filters");
    layout.chunk = made_up_chunk(shape, item_size);
  }
  require(layout.chunk.size() == shape.size(), "a chunk's rank is not the dataset's");
  require(layout.fill.empty() || std::ssize(layout.fill) == item_size, "wrong fill value size");
  for (const Fixup& fixup : layout.fixups) {
    require(fixup.offset >= 0 && fixup.size > 0 && fixup.count > 0 && fixup.offset <= item_size &&
                checked_product(fixup.size, fixup.count) <= item_size - fixup.offset,
            "a fixup lies outside the element");
  }
  layout.stride.resize(shape.size());
  layout.chunk_bytes = item_size;
  for (size_t k = shape.size(); k-- > 0;) {
    require(layout.chunk[k] > 0, "a chunk has no elements");
    layout.stride[k] = layout.chunk_bytes;
    layout.chunk_bytes = checked_product(layout.chunk_bytes, layout.chunk[k]);
  }
  require(layout.chunk_bytes <= kMostChunkBytes, "a chunk is larger than the limit of 4 GiB");
  layout.hash = hash_of(layout.pipeline.hash(), item_size, hash_of_range(layout.chunk),
                        hash_of_range(std::span(shape).subspan(1)));
}

void check_heap(const HeapFormat& heap, int64_t item_size) {
  const auto is_width = [](int bytes) { return bytes == 2 || bytes == 4 || bytes == 8; };
  require(heap.base >= 0 && heap.base < int64_t{1} << 61 && is_width(heap.address_bytes) &&
              is_width(heap.size_bytes) && item_size == 8 + heap.address_bytes,
          "the format of the heap does not fit the array");
}

// Calls `visit(axis, first)` with each coordinate of a chunk's first element, last axis first.
void for_each_coordinate(const Part& part, int64_t number, auto visit) {
  for (int k = static_cast<int>(part.layout->chunk.size()) - 1; k >= 0; --k) {
    const int64_t cells = std::max<int64_t>(part.grid(k), 1);
    visit(k, number % cells * part.layout->chunk[k]);
    number /= cells;
  }
}

}  // namespace

Index::Index(std::vector<int64_t> shape_in, int64_t item_size, std::vector<Layout> layouts_in,
             std::span<const PartEntry> parts, std::span<const ChunkEntry> chunks, Bytes names,
             std::shared_ptr<Files> files, Items items)
    : id(next_index_id++),
      shape(std::move(shape_in)),
      item_size(item_size),
      items(items),
      layouts(std::move(layouts_in)),
      parts(parts),
      chunks(chunks),
      names(names),
      files(std::move(files)) {
  require(rank() >= 1 && rank() <= kMostAxes, "an array has 1 to 32 axes");
  require(item_size > 0, "an element has no bytes");
  require(items.size >= 0 && items.size < 1 << 28, "an item of a sequence is too large");
  // With room to spare, no product or sum of coordinates can overflow from here on.
  int64_t bytes = checked_product(item_size, 2);
  for (int64_t length : shape) {
    require(length >= 0, "an axis has a negative length");
    bytes = checked_product(bytes, std::max<int64_t>(length, 1));
  }
  require_sound(!parts.empty() && parts.back().end_row == shape[0]);
  for (Layout& layout : layouts) {
    if (!layout.native) continue;
    complete(layout, shape, item_size);
    if (items.size) check_heap(layout.heap, item_size);
  }
}

Part Index::part(int64_t ordinal) const {
  require_sound(ordinal >= 0 && ordinal < std::ssize(parts));
  const PartEntry entry = parts[ordinal];
  const int64_t first_row = ordinal ? parts[ordinal - 1].end_row : 0;
  require_sound(first_row >= 0 && first_row <= entry.end_row && entry.end_row <= shape[0]);
  require_sound(entry.layout >= 0 && entry.layout < std::ssize(layouts));
  require_sound(entry.first_chunk >= 0 && entry.first_chunk <= std::ssize(chunks) &&
                entry.chunk_count >= 0 &&
                entry.chunk_count <= std::ssize(chunks) - entry.first_chunk);
  return {this,
          &layouts[entry.layout],
          ordinal,
          first_row,
          entry.end_row - first_row,
          entry.file,
          entry.origin,
          entry.offset,
          chunks.subspan(entry.first_chunk, entry.chunk_count)};
}

Part Index::part_with_row(int64_t row) const {
  // By hand, since a damaged table need not be sorted.
  int64_t low = 0, high = std::ssize(parts) - 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (parts[middle].end_row > row) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  const Part found = part(low);
  require_sound(row >= found.first_row && row - found.first_row < found.rows);
  return found;
}

bool Part::find(int64_t number, ChunkEntry& entry) const {
  if (layout->contiguous) {
    if (offset < 0) return false;
    uint64_t at = offset;
    int64_t stride = index->item_size, size = layout->chunk_bytes;
    for_each_coordinate(*this, number, [&](int k, int64_t first) {
      at += first * stride;
      if (layout->chunk[k] > length(k) - first) size = (length(k) - first) * stride;
      stride *= length(k);
    });
    entry = {number, at, static_cast<uint32_t>(size), 0};
    return true;
  }
  // In a table without gaps, a chunk's number is its place.
  auto found = chunks.begin() + std::min<int64_t>(number, std::ssize(chunks));
  if (found == chunks.end() || found->number != number) {
    found = std::partition_point(chunks.begin(), chunks.end(),
                                 [&](const ChunkEntry& other) { return other.number < number; });
  }
  if (found == chunks.end() || found->number != number) return false;
  entry = *found;
  return true;
}

std::vector<int64_t> Part::corner(int64_t number) const {
  std::vector<int64_t> coordinates(index->rank());
  for_each_coordinate(*this, number, [&](int k, int64_t first) { coordinates[k] = first; });
  return coordinates;
}

int64_t Part::bytes_inside(int64_t number) const {
  int64_t bytes = index->item_size;
  for_each_coordinate(*this, number, [&](int k, int64_t first) {
    bytes += (std::min(layout->chunk[k], length(k) - first) - 1) * layout->stride[k];
  });
  return bytes;
}

std::string Part::name() const {
  const PartEntry entry = index->parts[ordinal];
  const int64_t end = std::clamp<int64_t>(entry.name_end, 0, std::ssize(index->names));
  return {index->names.begin() + std::clamp<int64_t>(entry.name_begin, 0, end),
          index->names.begin() + end};
}

}  // namespace h5fast
