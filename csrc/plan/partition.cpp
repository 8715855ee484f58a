#include "plan/partition.h"

#include <algorithm>
#include <numeric>
#include <tuple>

#include "base/errors.h"

namespace h5fast {
namespace {

// Random rows are sorted for every batch, before any thread can start. Dealing them into buckets
// first is several times as fast as comparing them all.
void sort_by_start(std::vector<Run>& runs) {
  const auto before = [](const Run& a, const Run& b) { return a.start < b.start; };
  if (std::is_sorted(runs.begin(), runs.end(), before)) return;
  const auto [lowest, highest] = std::minmax_element(runs.begin(), runs.end(), before);
  const int64_t base = lowest->start;
  int shift = 0;
  while ((highest->start - base) >> shift >= 2 * std::ssize(runs)) ++shift;
  std::vector<size_t> ends(((highest->start - base) >> shift) + 2);
  for (const Run& run : runs) ++ends[((run.start - base) >> shift) + 1];
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  std::vector<Run> sorted(runs.size());
  for (const Run& run : runs) sorted[ends[(run.start - base) >> shift]++] = run;
  size_t begin = 0;
  for (size_t end : ends) {
    if (end - begin > 1) std::sort(sorted.begin() + begin, sorted.begin() + end, before);
    begin = end;
  }
  runs = std::move(sorted);
}

// Cuts runs wherever `room(position)` positions end a cell, and sorts the results.
std::vector<Run> cut_and_sort(std::span<const Run> runs, auto room) {
  std::vector<Run> cut;
  cut.reserve(runs.size());
  for (Run run : runs) {
    while (run.count > 0) {
      const int64_t count = run.count == 1 ? 1 : std::min(run.count, room(run.start));
      cut.push_back({run.start, count, run.place});
      run = {run.start + count, run.count - count, run.place + count};
    }
  }
  sort_by_start(cut);
  return cut;
}

using Slabs = std::vector<std::pair<Part, Slab>>;

// `rows` are the first arguments of a SplitAxis, for axis 0 of the part.
void add_slab(const Request& request, const Part& part, Slabs& slabs, auto... rows) {
  const Layout& layout = *part.layout;
  if (!layout.native) return;
  Slab slab{&request};
  slab.fixups =
      select_fixups(layout.fixups, request.byte_offset, request.byte_count, request.native_order);
  slab.axes.reserve(request.axes.size());
  slab.axes.emplace_back(rows..., layout.chunk[0], request.axes[0].out_stride);
  for (size_t k = 1; k < request.axes.size(); ++k) {
    const Axis& axis = request.axes[k];
    if (axis.is_range) {
      slab.axes.emplace_back(axis.start, axis.count, axis.step, 0, layout.chunk[k],
                             axis.out_stride);
    } else {
      slab.axes.emplace_back(axis.runs, layout.chunk[k], axis.out_stride);
    }
  }
  for (const SplitAxis& axis : slab.axes) slab.touches *= axis.groups();
  if (slab.touches) slabs.emplace_back(part, std::move(slab));
}

void split_by_part(const Request& request, Slabs& slabs) {
  const Index& index = *request.index;
  const Axis& rows = request.axes[0];
  if (rows.is_range) {
    for (int64_t done = 0; done < rows.count;) {
      const int64_t row = rows.start + done * rows.step;
      const Part part = index.part_with_row(row);
      const int64_t start = row - part.first_row;
      const int64_t count = std::min(rows.count - done, ceil_div(part.rows - start, rows.step));
      add_slab(request, part, slabs, start, count, rows.step, done);
      done += count;
    }
  } else {
    std::vector<Run> runs = cut_and_sort(rows.runs, [&](int64_t row) {
      const Part part = index.part_with_row(row);
      return part.first_row + part.rows - row;
    });
    for (auto next = runs.begin(); next != runs.end();) {
      const Part part = index.part_with_row(next->start);
      const auto first = next;
      for (; next != runs.end() && next->start - part.first_row < part.rows; ++next) {
        next->start -= part.first_row;
        require(next->count <= part.rows - next->start, "the index is damaged");
      }
      add_slab(request, part, slabs, std::span<const Run>(first, next));
    }
  }
}

}  // namespace

SplitAxis::SplitAxis(int64_t start, int64_t count, int64_t step, int64_t place,
                     int64_t chunk_length, int64_t out_stride)
    : start_(start),
      count_(count),
      step_(step),
      place_(place),
      chunk_length_(chunk_length),
      out_stride_(out_stride) {
  // Long steps put each position in a chunk of its own; short ones skip no chunk.
  groups_ = count <= 1 || step >= chunk_length
                ? count
                : (start + (count - 1) * step) / chunk_length - start / chunk_length + 1;
}

SplitAxis::SplitAxis(std::span<const Run> runs, int64_t chunk_length, int64_t out_stride)
    : chunk_length_(chunk_length), out_stride_(out_stride) {
  const std::vector<Run> cut =
      cut_and_sort(runs, [&](int64_t position) { return chunk_length - position % chunk_length; });
  runs_.reserve(cut.size());
  int64_t corner = 0;
  for (const Run& run : cut) {
    count_ += run.count;
    if (group_ends_.empty() || run.start - corner >= chunk_length) {
      group_ends_.emplace_back(run.start / chunk_length, 0);
      corner = group_ends_.back().first * chunk_length;
    } else if (Run& last = runs_.back(); run.start - corner == last.start + last.count &&
                                         run.place == last.place + last.count) {
      last.count += run.count;
      continue;
    }
    runs_.push_back({run.start - corner, run.count, run.place});
    group_ends_.back().second = runs_.size();
  }
  groups_ = std::ssize(group_ends_);
}

RunGroup SplitAxis::group(int64_t i) const {
  if (!runs_.empty()) {
    const size_t begin = i ? group_ends_[i - 1].second : 0;
    return {group_ends_[i].first, 1, out_stride_, &runs_[begin], group_ends_[i].second - begin, {}};
  }
  if (step_ >= chunk_length_) {
    const int64_t position = start_ + i * step_;
    const int64_t chunk = chunk_length_ == 1 ? position : position / chunk_length_;
    return {chunk, 1, out_stride_, nullptr, 1, {position - chunk * chunk_length_, 1, place_ + i}};
  }
  const int64_t chunk = (start_ < chunk_length_ ? 0 : start_ / chunk_length_) + i;
  const int64_t corner = chunk * chunk_length_;
  const auto positions_before = [&](int64_t limit) {
    return std::min(count_, step_ == 1 ? limit - start_ : ceil_div(limit - start_, step_));
  };
  const int64_t begin = i ? positions_before(corner) : 0;
  const int64_t end = positions_before(corner + chunk_length_);
  const Run run{start_ + begin * step_ - corner, end - begin, place_ + begin};
  return {chunk, step_, out_stride_, nullptr, 1, run};
}

Touch::Touch(const Part& part, const Slab& slab, int64_t index)
    : layout(*part.layout), slab(slab), rank(static_cast<int>(slab.axes.size())), chunk(0) {
  // Divisions are most of the cost for a small chunk, so the usual cases avoid them.
  int64_t stride = 1;
  for (int k = rank - 1; k >= 0; --k) {
    const int64_t count = slab.axes[k].groups();
    int64_t group = index;
    if (k > 0) {
      group = count == 1 ? 0 : index % count;
      if (count > 1) index /= count;
    }
    groups[k] = slab.axes[k].group(group);
    chunk += groups[k].chunk * stride;
    if (k > 0 && part.length(k) > layout.chunk[k]) stride *= part.grid(k);
  }
}

Plan::Plan(const Part& part, std::vector<Slab> slabs) : part(part), slabs_(std::move(slabs)) {
  if (slabs_.size() == 1) {
    size_ = slabs_[0].touches;
  } else if (!slabs_.empty()) {
    for (size_t s = 0; s < slabs_.size(); ++s) {
      for (int64_t t = 0; t < slabs_[s].touches; ++t) {
        visits_.push_back({Touch(part, slabs_[s], t).chunk, s, t});
      }
    }
    std::ranges::stable_sort(visits_, {}, &Visit::chunk);
    for (size_t v = 1; v <= visits_.size(); ++v) {
      if (v == visits_.size() || visits_[v].chunk != visits_[v - 1].chunk) ends_.push_back(v);
    }
    size_ = std::ssize(ends_);
  } else if (!part.layout->contiguous) {
    size_ = std::ssize(part.chunks);
  } else if (part.offset >= 0) {
    size_ = 1;
    for (int k = 0; k < part.index->rank(); ++k) size_ *= part.grid(k);
  }
}

int64_t Plan::chunk(int64_t i) const {
  if (slabs_.size() == 1) return Touch(part, slabs_[0], i).chunk;
  if (!slabs_.empty()) return visits_[ends_[i] - 1].chunk;
  return part.layout->contiguous ? i : std::max<int64_t>(part.chunks[i].number, 0);
}

double Plan::bytes_wanted() const {
  double total = 0;
  for (const Slab& slab : slabs_) {
    double bytes = static_cast<double>(slab.request->byte_count);
    for (const SplitAxis& axis : slab.axes) bytes *= static_cast<double>(axis.positions());
    total += bytes;
  }
  return total;
}

std::vector<Plan> partition(std::span<const Request> requests) {
  Slabs slabs;
  for (const Request& request : requests) split_by_part(request, slabs);
  const auto key = [](const auto& slab) {
    return std::tuple(slab.first.index->id, slab.first.ordinal);
  };
  if (!std::ranges::is_sorted(slabs, {}, key)) std::ranges::stable_sort(slabs, {}, key);
  std::vector<Plan> plans;
  plans.reserve(slabs.size());
  for (auto next = slabs.begin(); next != slabs.end();) {
    const auto first = next;
    std::vector<Slab> of_part;
    for (; next != slabs.end() && key(*next) == key(*first); ++next) {
      of_part.push_back(std::move(next->second));
    }
    plans.emplace_back(first->first, std::move(of_part));
  }
  return plans;
}

std::vector<Plan> every_chunk(const Index& index) {
  std::vector<Plan> plans;
  for (int64_t i = 0; i < std::ssize(index.parts); ++i) {
    const Part part = index.part(i);
    if (!part.layout->native) continue;
    Plan plan(part, {});
    if (plan.size()) plans.push_back(std::move(plan));
  }
  return plans;
}

}  // namespace h5fast
