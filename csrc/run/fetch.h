// A task's first step: getting stored bytes from its source, in few reads.
//
// Filtered chunks are fetched whole, into the thread's scratch memory. Of a raw chunk only the
// wanted *lines* are read. They wait in a list, so that neighbours can be merged and the rest go to
// the source together, straight into the result. Every read is timed by the job's pace.
//
// A task would wait for a remote source once for each read. So there it goes in *rounds*, each of
// which fetches all that some ranges need in one read, and serves `fetch` from that.
#pragma once

#include "base/per_thread.h"
#include "base/pool.h"
#include "plan/coalesce.h"
#include "plan/scatter.h"
#include "storage/byte_source.h"
#include "storage/pace.h"

namespace h5fast {

class Fetcher {
 public:
  Fetcher(const ByteSource& source, const ReadHints& hints, StoragePace& pace)
      : source_(source), hints_(hints), pace_(pace) {}

  ~Fetcher() {
    count(counters.bytes_read, bytes_read_);
    scratch_.lines.clear();
    scratch_.stored.trim();
    scratch_.round.trim();
  }

  // The bytes last until the next call.
  Bytes fetch(uint64_t offset, uint64_t size) {
    if (const Bytes all = source_.in_memory(); !all.empty()) return all.subspan(offset, size);
    if (const uint8_t* const found = in_round(offset, size)) return {found, size};
    const MutableBytes bytes = scratch_.stored.get(size);
    read_large({offset, size, bytes.data()});
    return bytes;
  }

  // Calls `use` with runs of `ranges` that together are all of them.
  template <class Range>
  void in_rounds(std::span<Range> ranges, auto&& use) {
    if (!hints_.is_remote) return use(ranges);
    while (!ranges.empty()) {
      const size_t count = fetch_round<Range>(ranges);
      use(ranges.first(count));
      round_.clear();
      ranges = ranges.subspan(count);
    }
  }

  // Of the raw chunk at `offset`. The bytes are in the result once `read_lines` has returned.
  void want_lines(const Touch& touch, uint64_t offset) {
    constexpr size_t kMostPendingLines = 4096;
    const Reach reach = reach_of(touch);
    const int64_t span = reach.end - reach.begin;
    // Many short lines, close together, are not worth listing.
    if (reach.lines > 16 && static_cast<double>(span) < line_gap_ * reach.lines &&
        span <= 4 * kMiB && (!hints_.is_remote || span > 64 * kKiB)) {
      count(counters.lines_read_as_one, static_cast<int64_t>(reach.lines));
      return scatter(touch, fetch(offset + reach.begin, span).data(), reach.begin);
    }
    for_each_lines(touch, [&](const Lines& lines) {
      for (int64_t i = 0; i < lines.count; ++i) {
        scratch_.lines.push_back({offset + lines.from + i * lines.from_stride,
                                  static_cast<uint64_t>(lines.length),
                                  lines.to + i * lines.to_stride});
        // One round cannot start within another.
        if (scratch_.lines.size() >= kMostPendingLines && round_.empty()) read_lines();
      }
    });
  }

  void read_lines() {
    if (hints_.is_remote) {
      in_rounds<Extent>(scratch_.lines, [&](std::span<Extent> lines) {
        for (const Extent& line : lines) read_large(line);
      });
      return scratch_.lines.clear();
    }
    scratch_.lone.clear();
    uint64_t lone_bytes = 0;
    for (std::span<const Extent> lines = scratch_.lines; !lines.empty();) {
      const Merged merged = coalesce(lines, line_gap_, hints_.largest);
      if (merged.count == 1 && merged.size > hints_.largest) {
        read_large(lines[0]);
      } else if (merged.count == 1) {
        scratch_.lone.push_back(lines[0]);
        lone_bytes += merged.size;
      } else {
        const Bytes bytes = fetch(merged.offset, merged.size);
        for (const Extent& line : lines.first(merged.count)) {
          std::memcpy(line.to, &bytes[line.offset - merged.offset], line.size);
        }
      }
      lines = lines.subspan(merged.count);
    }
    scratch_.lines.clear();
    if (scratch_.lone.empty()) return;
    bytes_read_ += lone_bytes;
    pace_.time(scratch_.lone.size(), lone_bytes, [&] { source_.read(scratch_.lone); });
  }

  // Idle threads help, if it is large enough.
  void read_large(const Extent& extent) {
    if (const uint8_t* const found = in_round(extent.offset, extent.size)) {
      return void(std::memcpy(extent.to, found, extent.size));
    }
    bytes_read_ += extent.size;
    pace_.time(1, extent.size, [&] {
      spread(extent.size, extent.size, [&](uint64_t first, uint64_t last) {
        const Extent portion[] = {{extent.offset + first, last - first, extent.to + first}};
        source_.read(portion);
      });
    });
  }

 private:
  // Returns how many of the first ranges it has fetched.
  template <class Range>
  size_t fetch_round(std::span<const Range> ranges) {
    std::vector<Extent> wanted;
    uint64_t bytes = 0;
    for (const Range& range : ranges) {
      if (bytes >= hints_.largest) break;
      wanted.push_back({range.offset, range.size, nullptr});
      bytes += range.size + hints_.gap;
    }
    std::ranges::sort(wanted, {}, &Extent::offset);
    uint8_t* const start = scratch_.round.get(bytes).data();
    uint8_t* to = start;
    for (std::span<const Extent> rest = wanted; !rest.empty();) {
      const Merged merged = coalesce(rest, hints_.gap, UINT64_MAX);
      round_.push_back({merged.offset, merged.size, to});
      to += merged.size;
      rest = rest.subspan(merged.count);
    }
    bytes_read_ += to - start;
    source_.read(round_);
    return wanted.size();
  }

  const uint8_t* in_round(uint64_t offset, uint64_t size) const {
    const auto after = std::ranges::upper_bound(round_, offset, {}, &Extent::offset);
    if (after == round_.begin() || offset + size > after[-1].offset + after[-1].size)
      return nullptr;
    return after[-1].to + (offset - after[-1].offset);
  }

  struct Scratch {
    Buffer stored, round;
    std::vector<Extent> lines, lone;
  };
  static inline PerThread<Scratch> thread_scratch_;

  const ByteSource& source_;
  const ReadHints& hints_;
  StoragePace& pace_;
  // Merged lines are copied twice, so a gap between them costs more than one between chunks.
  const uint64_t line_gap_ = hints_.gap / 4;
  Scratch& scratch_ = thread_scratch_.get();
  std::vector<Extent> round_;
  int64_t bytes_read_ = 0;
};

}  // namespace h5fast
