// Copying what a touch wants from a decoded chunk into the result. Pure geometry.
//
// A touch comes down to *lines*: bytes that are consecutive both in the chunk and in the result.
// Trailing axes that are consecutive on both sides merge, so a whole chunk can be a single line.
//
// Every way of copying here writes the same bytes as `scatter`, and writes only the touch's own. So
// threads may deliver different touches at once. Nothing is checked: the request was normalised.
#pragma once

#include "plan/partition.h"

namespace h5fast {

// `count` lines of `length` bytes, evenly spaced.
struct Lines {
  int64_t from;  // bytes into the chunk
  uint8_t* to;
  int64_t length;
  int64_t count = 1, from_stride = 0, to_stride = 0;
};

// Visits the lines on the axes from `axis` to `innermost`, given where those before it lead.
void walk_lines(const Touch& touch, int axis, int innermost, const Lines& base, auto& visit) {
  const RunGroup& group = touch.groups[axis];
  const int64_t stride = touch.layout.stride[axis];
  for (const Run& run : group.runs()) {
    Lines lines{base.from + run.start * stride,
                base.to + run.place * group.out_stride,
                base.length,
                run.count,
                stride * group.step,
                group.out_stride};
    if (axis < innermost) {
      for (int64_t i = 0; i < run.count; ++i) {
        const Lines inner{lines.from + i * lines.from_stride, lines.to + i * lines.to_stride,
                          lines.length};
        walk_lines(touch, axis + 1, innermost, inner, visit);
      }
    } else if (lines.from_stride == lines.length && lines.to_stride == lines.length) {
      visit(Lines{lines.from, lines.to, lines.length * lines.count});
    } else {
      visit(lines);
    }
  }
}

// Merges trailing axes into `line`. Returns the last axis that did not merge, or -1.
int merge_axes(const Touch& touch, Lines& line);

void for_each_lines(const Touch& touch, auto&& visit) {
  Lines line;
  const int innermost = merge_axes(touch, line);
  if (innermost < 0) {
    visit(line);
  } else {
    walk_lines(touch, 0, innermost, line, visit);
  }
}

// The bytes of a chunk between the first and the last that a touch wants.
struct Reach {
  int64_t begin, end;
  double bytes_wanted, lines;
};
Reach reach_of(const Touch& touch);

// Where the chunk goes if it goes there whole and as it is; otherwise null.
uint8_t* whole_destination(const Touch& touch);

// `chunk` holds the chunk's bytes from `begin` on.
void scatter(const Touch& touch, const uint8_t* chunk, int64_t begin = 0);

// Whether undoing a shuffle line by line beats undoing it first.
bool suits_fused_unshuffle(const Touch& touch, int64_t element_size);
void scatter_shuffled(const Touch& touch, const uint8_t* chunk, int64_t element_size);

// A *band* is neighbouring chunks whose narrow lines lie side by side in the result. Copying them
// together writes each cache line of the result once.
constexpr int64_t kNarrowLine = 64;

// The length of a touch's lines if it could be part of a band; otherwise 0.
int64_t band_line(const Touch& touch);
// Whether `next` lies `places` chunks after `first` in one band.
bool continues_band(const Touch& first, const Touch& next, int64_t places);
// The chunks lie `spacing` bytes apart.
void scatter_band(const Touch& first, const uint8_t* chunks, int64_t count, int64_t spacing);

void scatter_fill(const Touch& touch);

// To be called once the touch's bytes are in the result.
void fix_up(const Touch& touch);

}  // namespace h5fast
