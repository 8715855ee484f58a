// HDF5's global heap, where variable-length values lie. No I/O and no threads.
//
// An element of such a dataset is a *reference*: a count of items, the address of a *collection*,
// and the number of an *object* in it. A collection is never compressed and has no checksum:
//
//   "GCOL", version 1, 3 unused bytes, its whole size      padded to 16 bytes
//   for each object: its number, 6 unused bytes, its size  padded to 16 bytes
//                    its bytes                             padded to a multiple of 8
//
// Number 0 marks the free space at the end. All numbers are little-endian, and the file says how
// many bytes its addresses and sizes have. Every size is checked here before it is used.
#pragma once

#include <algorithm>
#include <vector>

#include "base/errors.h"
#include "plan/layout.h"

namespace h5fast {

struct Reference {
  Reference(const uint8_t* at, const HeapFormat& format)
      : count(load_little_endian(at, 4)),
        address(load_little_endian(at + 4, format.address_bytes)),
        number(load_little_endian(at + 4 + format.address_bytes, 4)) {}

  // As an element that was never written is.
  bool is_null() const { return !address && !count; }

  uint64_t count, address, number;
};

class Collection {
 public:
  static constexpr uint64_t kHeaderBytes = 16;  // of a collection, and of an object
  static constexpr uint64_t kUsualLeastBytes = 4096;

  // The room that an object of this size takes.
  static constexpr uint64_t room_for(uint64_t size) { return kHeaderBytes + (size + 7) / 8 * 8; }

  // Of the collection whose first bytes are `start`, and which has at most `room` in its file.
  static uint64_t size_of(Bytes start, uint64_t room, const HeapFormat& format) {
    if (start.size() < kHeaderBytes) corrupt("it lies past the end of the file");
    if (std::memcmp(start.data(), "GCOL\1", 5)) corrupt("it lacks its signature");
    const uint64_t size = size_in(start.data(), format);
    if (size < kHeaderBytes || size > room) corrupt("its size does not fit the file");
    return size;
  }

  // Whether the object whose header is at `header` is the one with this number and size.
  static bool is_object(const uint8_t* header, uint64_t number, uint64_t size,
                        const HeapFormat& format) {
    return number && load_little_endian(header, 2) == number && size_in(header, format) == size;
  }

  // Lists the objects. `whole` must last while `object` is used.
  void parse(Bytes whole, const HeapFormat& format) {
    objects_.clear();
    for (uint64_t at = kHeaderBytes; at + kHeaderBytes <= whole.size();) {
      const uint64_t number = load_little_endian(&whole[at], 2), size = size_in(&whole[at], format);
      if (!number) break;
      if (size > whole.size() - at - kHeaderBytes) corrupt("an object reaches past its end");
      if (number >= objects_.size()) objects_.resize(std::max<size_t>(2 * number, 64));
      if (objects_[number].data()) corrupt("two objects have the same number");
      objects_[number] = whole.subspan(at + kHeaderBytes, size);
      at += room_for(size);
    }
  }

  Bytes object(uint64_t number, uint64_t size) const {
    if (number >= objects_.size() || !objects_[number].data()) corrupt("it lacks a value");
    if (objects_[number].size() != size) corrupt("a value has another size than the dataset says");
    return objects_[number];
  }

 private:
  static uint64_t size_in(const uint8_t* header, const HeapFormat& format) {
    return load_little_endian(header + 8, format.size_bytes);
  }

  std::vector<Bytes> objects_;  // by number
};

}  // namespace h5fast
