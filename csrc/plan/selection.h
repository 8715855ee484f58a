// What to read, and where to put it.
//
// A *position* is a coordinate on one axis of the array, and a *place* is one on the same axis of
// the result. A *request* sends positions to places on each axis, and reads every combination.
//
// `normalise` is the only check of a request. After it, every position lies inside the array, every
// place lies inside the result, and every range ascends.
#pragma once

#include <vector>

#include "plan/layout.h"

namespace h5fast {

// `count` consecutive positions from `start`, which go to consecutive places from `place`.
struct Run {
  int64_t start, count, place;
};

// The positions wanted on one axis: either an evenly spaced range, or runs in any order.
struct Axis {
  bool is_range = true;
  int64_t start = 0, count = 0, step = 1;
  std::vector<Run> runs;

  int64_t out_length = 0;
  int64_t out_stride = 0;  // bytes, of either sign

  // Calls `visit(position, bytes from place 0 to its place)`, in order.
  void for_each(auto&& visit) const {
    for (int64_t i = 0; is_range && i < count; ++i) visit(start + i * step, i * out_stride);
    for (const Run& run : runs) {
      for (int64_t i = 0; i < run.count; ++i) visit(run.start + i, (run.place + i) * out_stride);
    }
  }
};

// Every combination of one position from each axis.
struct Request {
  const Index* index = nullptr;
  std::vector<Axis> axes;
  uint8_t* out = nullptr;

  // The bytes wanted of each element: all of it, or one member.
  int64_t byte_offset = 0, byte_count = 0;
  bool native_order = false;

  // Throws unless it stays inside the array and `out`. Then makes each range ascend.
  void normalise();
};

}  // namespace h5fast
