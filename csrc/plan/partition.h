// Splitting requests by chunk. Pure geometry: no I/O, no threads.
//
// Each axis of a request is cut at the chunk boundaries into runs, and the runs in one chunk form a
// *group*. One group from each axis is a *touch*: all that the request wants of one chunk. A *slab*
// is what a request wants of one part. A *plan* holds all the slabs of one part, and lists each
// chunk that they touch once, in order.
//
// A group has at least one run, none is empty, and they are sorted by their starts. Touches are
// computed when asked for, never stored, so the plan of one request of ranges has a fixed size.
#pragma once

#include <vector>

#include "plan/selection.h"

namespace h5fast {

// The `start` of its runs counts from the start of the chunk.
struct RunGroup {
  int64_t chunk;  // its place in the grid, on this axis
  int64_t step;   // between the positions of a run
  int64_t out_stride;

  std::span<const Run> runs() const { return {many ? many : &one, size}; }

  const Run* many;
  size_t size;
  Run one;
};

class SplitAxis {
 public:
  // A range goes to places from `place` on.
  SplitAxis(int64_t start, int64_t count, int64_t step, int64_t place, int64_t chunk_length,
            int64_t out_stride);
  SplitAxis(std::span<const Run> runs, int64_t chunk_length, int64_t out_stride);

  int64_t groups() const { return groups_; }
  int64_t positions() const { return count_; }
  RunGroup group(int64_t i) const;

 private:
  int64_t start_ = 0, count_ = 0, step_ = 1, place_ = 0, chunk_length_, out_stride_, groups_ = 0;
  // Of runs:
  std::vector<Run> runs_;
  std::vector<std::pair<int64_t, size_t>> group_ends_;  // chunk, and the end of its runs
};

struct Slab {
  const Request* request;
  std::vector<SplitAxis> axes = {};
  std::vector<Fixup> fixups = {};
  int64_t touches = 1;
};

struct Touch {
  Touch(const Part& part, const Slab& slab, int64_t index);

  const Layout& layout;
  const Slab& slab;
  int rank;
  int64_t chunk;  // its number
  RunGroup groups[kMostAxes];
};

class Plan {
 public:
  // Without slabs, it lists every stored chunk, to be checked and not delivered.
  Plan(const Part& part, std::vector<Slab> slabs);

  const Part part;

  int64_t size() const { return size_; }
  int64_t chunk(int64_t i) const;
  const std::vector<Slab>& slabs() const { return slabs_; }

  // How many bytes it delivers; a float, since selections may repeat without bound.
  double bytes_wanted() const;

  void for_each_touch(int64_t i, auto&& visit) const {
    if (slabs_.size() == 1) {
      visit(Touch(part, slabs_[0], i));
    } else if (!slabs_.empty()) {
      for (size_t v = i ? ends_[i - 1] : 0; v < ends_[i]; ++v) {
        visit(Touch(part, slabs_[visits_[v].slab], visits_[v].touch));
      }
    }
  }

 private:
  struct Visit {
    int64_t chunk;
    size_t slab;
    int64_t touch;
  };

  std::vector<Slab> slabs_;
  int64_t size_ = 0;
  // With several slabs, which may share chunks:
  std::vector<Visit> visits_;
  std::vector<size_t> ends_;
};

// The requests must be normalised, and outlive the plans.
std::vector<Plan> partition(std::span<const Request> requests);

// A plan for all the stored chunks of each native part.
std::vector<Plan> every_chunk(const Index& index);

}  // namespace h5fast
