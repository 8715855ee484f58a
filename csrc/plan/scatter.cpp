#include "plan/scatter.h"

#include <algorithm>

#include "codecs/constant.h"
#include "codecs/shuffle.h"

namespace h5fast {
namespace {

constexpr int64_t kRowsAhead = 16;

// A short line of one of these lengths is one load and one store, where `memcpy` would be a call.
void with_length(int64_t length, auto copy) { with_constant<1, 2, 4, 8, 16, 32>(length, copy); }

}  // namespace

int merge_axes(const Touch& touch, Lines& line) {
  const Request& request = *touch.slab.request;
  line = {request.byte_offset, request.out, request.byte_count};
  int axis = touch.rank - 1;
  for (; axis >= 0; --axis) {
    const RunGroup& group = touch.groups[axis];
    const Run& run = group.runs()[0];
    const int64_t stride = touch.layout.stride[axis];
    const bool adjoins = group.step == 1 && stride == line.length && group.out_stride == stride;
    if (group.size > 1 || (run.count > 1 && !adjoins)) break;
    line.from += run.start * stride;
    line.to += run.place * group.out_stride;
    line.length *= run.count;
  }
  return axis;
}

Reach reach_of(const Touch& touch) {
  const Request& request = *touch.slab.request;
  Lines line;
  const int innermost = merge_axes(touch, line);
  Reach reach{request.byte_offset, request.byte_offset + request.byte_count,
              static_cast<double>(request.byte_count), 1};
  for (int k = 0; k < touch.rank; ++k) {
    const RunGroup& group = touch.groups[k];
    const int64_t stride = touch.layout.stride[k];
    int64_t last = 0, positions = 0;
    for (const Run& run : group.runs()) {
      last = std::max(last, run.start + (run.count - 1) * group.step);
      positions += run.count;
    }
    reach.begin += group.runs()[0].start * stride;
    reach.end += last * stride;
    reach.bytes_wanted *= static_cast<double>(positions);
    const bool runs_are_lines =
        k == innermost && stride * group.step == line.length && group.out_stride == line.length;
    if (k <= innermost) reach.lines *= static_cast<double>(runs_are_lines ? group.size : positions);
  }
  return reach;
}

uint8_t* whole_destination(const Touch& touch) {
  Lines line;
  return merge_axes(touch, line) < 0 && line.length == touch.layout.chunk_bytes ? line.to : nullptr;
}

void scatter(const Touch& touch, const uint8_t* chunk, int64_t begin) {
  for_each_lines(touch, [&](const Lines lines) {
    const uint8_t* from = chunk + (lines.from - begin);
    with_length(lines.length, [&](auto length) {
      for (int64_t i = 0; i < lines.count; ++i) {
        std::memcpy(lines.to + i * lines.to_stride, from + i * lines.from_stride, length);
      }
    });
  });
}

bool suits_fused_unshuffle(const Touch& touch, int64_t element_size) {
  const Request& request = *touch.slab.request;
  if (request.index->item_size % element_size || request.byte_offset % element_size ||
      request.byte_count % element_size) {
    return false;
  }
  // A short line goes byte by byte, which is slower unless most of the chunk is left alone.
  const Reach reach = reach_of(touch);
  return reach.bytes_wanted >= 64 * element_size * reach.lines ||
         16 * reach.bytes_wanted <= touch.layout.chunk_bytes;
}

void scatter_shuffled(const Touch& touch, const uint8_t* chunk, int64_t element_size) {
  const int64_t plane = touch.layout.chunk_bytes / element_size;
  for_each_lines(touch, [&](const Lines& lines) {
    const uint8_t* from = chunk + lines.from / element_size;
    const int64_t stride = lines.from_stride / element_size, count = lines.length / element_size;
    for (int64_t i = 0; i < lines.count; ++i) {
      unshuffle(from + i * stride, plane, element_size, count, lines.to + i * lines.to_stride);
    }
  });
}

int64_t band_line(const Touch& touch) {
  Lines line;
  const int innermost = merge_axes(touch, line);
  const RunGroup& last = touch.groups[touch.rank - 1];
  const bool only_last_merged = innermost >= 0 && innermost < touch.rank - 1 &&
                                line.length == last.runs()[0].count * last.out_stride;
  // Otherwise the walk would merge the innermost axis too.
  const bool stays_narrow = only_last_merged && touch.groups[innermost].out_stride != line.length;
  return stays_narrow && line.length <= kNarrowLine ? line.length : 0;
}

bool continues_band(const Touch& first, const Touch& next, int64_t places) {
  const int last = first.rank - 1;
  for (int k = 0; k < last; ++k) {
    if (first.groups[k].chunk != next.groups[k].chunk) return false;
  }
  const Run &a = first.groups[last].runs()[0], &b = next.groups[last].runs()[0];
  return next.groups[last].size == 1 && b.start == a.start && b.count == a.count &&
         b.place == a.place + places * a.count;
}

void scatter_band(const Touch& first, const uint8_t* chunks, int64_t count, int64_t spacing) {
  for_each_lines(first, [&](const Lines lines) {
    with_length(lines.length, [=](auto length) {
      for (int64_t i = 0; i < lines.count; ++i) {
        const uint8_t* from = chunks + lines.from + i * lines.from_stride;
        uint8_t* to = lines.to + i * lines.to_stride;
        // The CPU does not foresee writes that are this far apart.
        if (i + kRowsAhead < lines.count) {
          for (int64_t at = 0; at < count * length + 63; at += 64) {
            __builtin_prefetch(to + kRowsAhead * lines.to_stride + std::min(at, count * length - 1),
                               1, 2);
          }
        }
        for (int64_t c = 0; c < count; ++c)
          std::memcpy(to + c * length, from + c * spacing, length);
      }
    });
  });
}

void scatter_fill(const Touch& touch) {
  const Request& request = *touch.slab.request;
  const std::vector<uint8_t>& fill = touch.layout.fill;
  for_each_lines(touch, [&](const Lines& lines) {
    for (int64_t i = 0; i < lines.count; ++i) {
      uint8_t* to = lines.to + i * lines.to_stride;
      if (fill.empty()) {
        std::memset(to, 0, lines.length);
        continue;
      }
      std::memcpy(to, &fill[request.byte_offset], request.byte_count);
      for (int64_t done = request.byte_count; done < lines.length; done *= 2) {
        std::memcpy(to + done, to, std::min(done, lines.length - done));
      }
    }
  });
}

void fix_up(const Touch& touch) {
  if (touch.slab.fixups.empty()) return;
  for_each_lines(touch, [&](const Lines& lines) {
    for (int64_t i = 0; i < lines.count; ++i) {
      apply_fixups(touch.slab.fixups, touch.slab.request->byte_count,
                   MutableBytes(lines.to + i * lines.to_stride, lines.length));
    }
  });
}

}  // namespace h5fast
