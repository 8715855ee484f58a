#include "plan/mappings.h"

#include <algorithm>

#include "base/errors.h"

namespace h5fast {
namespace {

constexpr uint64_t kFileIsShared = 1, kNameIsShared = 2, kFileIsOwn = 4;
constexpr uint64_t kNothing = 0, kHyperslabs = 2, kEverything = 3;
constexpr uint64_t kRegular = 1;
constexpr uint64_t kMostAxes = 32;

class Cursor {
 public:
  explicit Cursor(Bytes block) : block_(block) {}

  int64_t place() const { return static_cast<int64_t>(at_); }

  uint64_t number(uint64_t size) {
    require(size >= 1 && size <= 8 && size <= block_.size() - at_, "the mappings are cut short");
    uint64_t value = 0;
    for (uint64_t i = 0; i < size; ++i) value |= uint64_t{block_[at_++]} << 8 * i;
    return value;
  }

  // Returns where it started.
  int64_t skip_text() {
    const int64_t start = place();
    while (number(1)) continue;
    return start;
  }

 private:
  Bytes block_;
  size_t at_ = 0;
};

// Passes a selection, and gives its box on each axis of `shape`, which may have none.
void read_selection(Cursor& cursor, std::span<const int64_t> shape, int64_t* box) {
  const uint64_t kind = cursor.number(4), version = cursor.number(4);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    box[2 * axis] = 0;
    box[2 * axis + 1] = shape[axis] - 1;
  }
  if ((kind == kNothing || kind == kEverything) && version == 1) {
    cursor.number(8);
    return;
  }
  require(kind == kHyperslabs && version >= 1 && version <= 3, "a selection has a new format");
  const uint64_t flags = cursor.number(version == 1 ? 4 : 1);
  const uint64_t sized = cursor.number(version == 3 ? 1 : 4);
  const uint64_t size = version == 3 ? sized : 4 * version, rank = cursor.number(4);
  require(rank >= 1 && rank <= kMostAxes, "a selection has no valid rank");
  require(shape.empty() || shape.size() == rank, "a selection has another rank");

  uint64_t firsts[kMostAxes], lasts[kMostAxes];
  if (version > 1 && flags & kRegular) {
    for (uint64_t axis = 0; axis < rank; ++axis) {
      const uint64_t start = cursor.number(size), stride = cursor.number(size);
      const uint64_t count = cursor.number(size), width = cursor.number(size);
      const uint64_t unlimited = UINT64_MAX >> (64 - 8 * size);
      uint64_t last;
      const bool is_endless = count == unlimited || width == unlimited ||
                              __builtin_mul_overflow(count - 1, stride, &last) ||
                              __builtin_add_overflow(last, start, &last) ||
                              __builtin_add_overflow(last, width - 1, &last);
      firsts[axis] = start;
      lasts[axis] = is_endless ? UINT64_MAX : last;
    }
  } else {
    std::fill_n(firsts, rank, UINT64_MAX);
    std::fill_n(lasts, rank, 0);
    for (uint64_t blocks = cursor.number(size); blocks; --blocks) {
      for (uint64_t axis = 0; axis < rank; ++axis)
        firsts[axis] = std::min(firsts[axis], cursor.number(size));
      for (uint64_t axis = 0; axis < rank; ++axis)
        lasts[axis] = std::max(lasts[axis], cursor.number(size));
    }
  }
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const uint64_t end = static_cast<uint64_t>(box[2 * axis + 1]);
    box[2 * axis + 1] = static_cast<int64_t>(std::min(lasts[axis], end));
    box[2 * axis] = static_cast<int64_t>(std::min({firsts[axis], lasts[axis], end}));
  }
}

}  // namespace

std::vector<int64_t> list_mappings(Bytes block, int length_size, std::span<const int64_t> shape) {
  require(std::ranges::all_of(shape, [](int64_t length) { return length > 0; }), "it is empty");
  Cursor cursor(block);
  const uint64_t version = cursor.number(1), count = cursor.number(length_size);
  require(version <= 1, "the mappings have a new format");
  const size_t width = kBox + 2 * shape.size();
  std::vector<int64_t> rows;
  for (uint64_t number = 0; number < count; ++number) {
    const uint64_t flags = version ? cursor.number(1) : 0;
    require(flags <= (kFileIsShared | kNameIsShared | kFileIsOwn), "a mapping has a new flag");
    // Since version 1, a text that an earlier mapping has is given as that mapping's number.
    const auto text = [&](bool is_shared, MappingColumn column) {
      if (!is_shared) return cursor.skip_text();
      const uint64_t earlier = cursor.number(length_size);
      require(earlier < number, "a mapping refers to a later one");
      return rows[earlier * width + column];
    };
    rows.resize(rows.size() + width);
    int64_t* row = &rows[number * width];
    row[kFile] = flags & kFileIsOwn ? -1 : text(flags & kFileIsShared, kFile);
    row[kName] = text(flags & kNameIsShared, kName);
    row[kOrigin] = cursor.place();
    read_selection(cursor, {}, nullptr);
    row[kTarget] = cursor.place();
    read_selection(cursor, shape, row + kBox);
    row[kEnd] = cursor.place();
  }
  // A parse that went astray would hardly end just before the checksum.
  require(static_cast<size_t>(cursor.place()) + 4 == block.size(), "the mappings end too soon");
  return rows;
}

}  // namespace h5fast
