// Whole jobs, from partition to scatter, against a loop that copies one element at a time.
// With damaged tables any result will do, as long as no byte outside the output is touched.
#include "base/cpu.h"
#include "run/cached_rows.h"
#include "run/job.h"
#include "sample.h"

namespace h5fast::fuzz {
namespace {

// Lengths are drawn from what is left of a budget, so that any one axis can be long.
int64_t draw_length(Choices& choices, int64_t& budget) {
  const int64_t length = choices.between(1, std::min<int64_t>(budget, choices.one_in(4) ? 200 : 9));
  budget /= length;
  return length;
}

void add_part(Sample& sample, int64_t rows, Choices& choices) {
  Layout layout;
  std::vector<Filter> filters;
  layout.contiguous = choices.one_in(5);
  if (!layout.contiguous) {
    for (size_t k = 0; k < sample.shape.size(); ++k) {
      const int64_t length = k ? sample.shape[k] : std::max<int64_t>(rows, 1);
      layout.chunk.push_back(choices.one_in(3) ? length : choices.between(1, length + 1));
    }
    const int64_t element = choices.one_in(4) ? choices.between(1, 9) : sample.item_size;
    if (choices.one_in(2)) filters.push_back({&kShuffle, {static_cast<uint32_t>(element)}});
    if (choices.one_in(3)) filters.push_back({&kLz4, {}});
    if (choices.one_in(3)) filters.push_back({&kFletcher32, {}});
  }
  if (choices.one_in(2)) {
    for (int64_t b = 0; b < sample.item_size; ++b) layout.fill.push_back(200 + b);
  }
  if (choices.one_in(3)) layout.fixups.push_back({Fixup::kSwapBytes, 0, sample.item_size, 1});
  sample.add_part(rows, layout, filters, choices);
}

Axis draw_axis(int64_t length, Choices& choices, std::vector<int64_t>& positions) {
  Axis axis;
  axis.is_range = !choices.one_in(3);
  if (axis.is_range) {
    axis.count = length;
    if (choices.one_in(2)) {
      axis.start = choices.below(length);
      axis.step = (choices.one_in(2) ? choices.between(1, 12) : 1) * (choices.one_in(4) ? -1 : 1);
      const int64_t room = axis.step > 0 ? length - axis.start : axis.start + 1;
      const int64_t most = ceil_div(room, std::abs(axis.step));
      axis.count = most - choices.below(most + 1);
    }
    for (int64_t i = 0; i < axis.count; ++i) positions.push_back(axis.start + i * axis.step);
  } else {
    for (int64_t runs = choices.between(1, 24); runs-- && std::ssize(positions) <= length;) {
      const int64_t start = choices.below(length);
      const int64_t count = choices.one_in(2) ? choices.below(length - start + 1) : 1;
      axis.runs.push_back({start, count, std::ssize(positions)});
      for (int64_t i = 0; i < count; ++i) positions.push_back(start + i);
    }
  }
  axis.out_length = std::ssize(positions);
  return axis;
}

// A request whose output may have gaps, reversed axes or Fortran's order.
struct Read {
  Read(const Sample& sample, const Index& index, Choices& choices)
      : positions(sample.shape.size()) {
    request.index = &index;
    request.byte_count = sample.item_size;
    if (choices.one_in(4)) {
      request.byte_offset = choices.below(sample.item_size);
      request.byte_count = choices.between(1, sample.item_size - request.byte_offset);
    }
    request.native_order = choices.one_in(2);
    const size_t rank = sample.shape.size();
    for (size_t k = 0; k < rank; ++k) {
      request.axes.push_back(draw_axis(sample.shape[k], choices, positions[k]));
    }
    const bool fortran = choices.one_in(8);
    int64_t stride = request.byte_count;
    for (size_t i = 0; i < rank; ++i) {
      Axis& axis = request.axes[fortran ? i : rank - 1 - i];
      const int64_t length = std::max<int64_t>(axis.out_length, 1);
      axis.out_stride = stride += choices.one_in(8) ? 3 : 0;
      if (choices.one_in(8)) {
        first_byte += (length - 1) * stride;
        axis.out_stride = -stride;
      }
      stride *= length;
    }
    out.assign(stride, 0x55);
    request.out = &out[first_byte];
  }

  std::vector<uint8_t> copy_naively(const Sample& sample) const {
    std::vector<uint8_t> result(out.size(), 0x55);
    Point counts;
    for (const auto& axis : positions) counts.push_back(std::ssize(axis));
    for_each_point(counts, [&](const Point& place) {
      int64_t element = 0, to = first_byte;
      for (size_t k = 0; k < place.size(); ++k) {
        element = element * sample.shape[k] + positions[k][place[k]];
        to += place[k] * request.axes[k].out_stride;
      }
      std::copy_n(&sample.values[element * sample.item_size + request.byte_offset],
                  request.byte_count, &result[to]);
      size_t part = 0;
      while (sample.parts[part].end_row <= positions[0][place[0]]) ++part;
      if (request.native_order && request.byte_count == sample.item_size &&
          !sample.layouts[part].fixups.empty()) {
        std::reverse(&result[to], &result[to] + request.byte_count);
      }
    });
    return result;
  }

  Request request;
  std::vector<std::vector<int64_t>> positions;
  std::vector<uint8_t> out, expected;
  int64_t first_byte = 0;
};

template <class Record>
void damage(std::vector<Record>& table, Choices& choices) {
  for (int64_t times = choices.below(4); times-- && !table.empty();) {
    const int64_t extremes[] = {-1, 0, INT32_MAX, UINT32_MAX, INT64_MAX, INT64_MIN};
    auto* at = reinterpret_cast<uint8_t*>(&table[choices.below(std::ssize(table))]) +
               8 * choices.below(sizeof(Record) / 8);
    uint64_t word;
    std::memcpy(&word, at, 8);
    word = choices.one_in(3) ? extremes[choices.below(6)] : word + choices.between(-20, 20);
    std::memcpy(at, &word, 8);
  }
}

void read_cached_rows(const Sample& sample, const Index& index, Choices& choices, bool damaged) {
  const int64_t size = sample.row_bytes();
  std::vector<Run> rows;
  std::vector<uint8_t> expected;
  for (int64_t place = 0, count = choices.between(1, 6); place < count; ++place) {
    rows.push_back({choices.below(sample.shape[0]), 1, place});
    const auto row = Bytes(sample.values).subspan(rows.back().start * size, size);
    expected.insert(expected.end(), row.begin(), row.end());
  }
  std::vector<uint8_t> out(expected.size());
  const bool copied = copy_cached_rows(index, rows, false, out.data());
  expect(!copied || damaged || same(out, expected), "cached rows are the sample's");
}

void finish(Job& job) {
  job.start(true);
  while (!job.wait_briefly()) {
  }
}

void test(Choices choices) {
  const bool damaged = choices.one_in(4);
  const int64_t item_sizes[] = {4, 1, 2, 8, 3, 16, 21, 40};
  const int64_t item_size = item_sizes[choices.below(8)];
  int64_t budget = choices.one_in(8) ? 2000 : 200;
  const int64_t rows = draw_length(choices, budget);
  Point row_shape(choices.below(4));
  for (int64_t& length : row_shape) length = draw_length(choices, budget);
  Sample sample(row_shape, item_size);
  add_part(sample, rows, choices);
  for (int64_t more = choices.below(3); more--;) add_part(sample, choices.below(rows + 1), choices);
  if (damaged) {
    damage(sample.parts, choices);
    damage(sample.chunks, choices);
  }

  try {
    const auto index = sample.open();
    std::vector<Read> reads;
    for (int64_t count = choices.between(1, 3); count--;) {
      reads.emplace_back(sample, *index, choices);
    }
    std::vector<Request> requests;
    for (Read& read : reads) {
      requests.push_back(read.request);
      if (!damaged) read.expected = read.copy_naively(sample);
    }
    // Later rounds find chunks in the cache, which may have room for all, a few or none of them.
    const int64_t limit = choices.one_in(2) ? kMiB : choices.below(40) * 100;
    const bool eager = choices.one_in(2);
    for (int round = 0; round < 5; ++round) {
      if (round < 2) chunk_cache::set_limit(limit, eager);
      tuned_kernels = round > 0 && cpu_has_tuned_kernels();
      for (Read& read : reads) std::fill(read.out.begin(), read.out.end(), 0x55);
      Job job(requests, round == 1 ? 3 : 1);
      finish(job);
      for (const Read& read : reads) {
        expect(damaged || same(read.out, read.expected), "a read is the naive loop's");
      }
    }
    read_cached_rows(sample, *index, choices, damaged);
    Job check(*index, 1);
    finish(check);
    expect(damaged || check.faults().empty(), "a sound index has no faults");
  } catch (const Fault& fault) {
    expect(damaged, fault.what());
  } catch (const std::invalid_argument& error) {
    expect(damaged, error.what());
  }
}

}  // namespace
}  // namespace h5fast::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  h5fast::fuzz::test(h5fast::fuzz::Choices({data, size}));
  return 0;
}
