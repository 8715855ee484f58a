// Reads of variable-length values, against a reader that searches the heap anew for each.
//
// An input is the choices that `test` draws, and then a file: references first, and any bytes
// after.
#include <optional>
#include <set>

#include "harness.h"
#include "heap/heap_read.h"
#include "storage/memory.h"

namespace h5fast::fuzz {
namespace {

class OneFile final : public Files {
 public:
  OneFile(Bytes bytes, ReadHints hints) : Files(hints), memory_(bytes, *this) {}
  std::shared_ptr<const ByteSource> open(int64_t file) override { return memory_.open(file); }
  std::string path(int64_t) const override { return "input"; }

 private:
  MemoryFiles memory_;
};

struct Searched {
  std::optional<Bytes> value;
  bool is_sound = false;  // the whole collection too
};

Searched search_naively(Bytes file, size_t reference, const HeapFormat& format, uint64_t item) {
  const auto number_at = [&](uint64_t at, int bytes) {
    uint64_t value = 0;
    while (bytes--) value = value << 8 | file[at + bytes];
    return value;
  };
  const uint64_t size = number_at(reference, 4) * item;
  const uint64_t address = number_at(reference + 4, format.address_bytes);
  const uint64_t wanted = number_at(reference + 4 + format.address_bytes, 4);
  if (!address && !size) return {Bytes(), true};
  const uint64_t start = format.base + address;
  if (address > file.size() || start + 16 > file.size() || std::memcmp(&file[start], "GCOL\1", 5)) {
    return {};
  }
  const uint64_t length = number_at(start + 8, format.size_bytes), end = start + length;
  if (length > file.size() - start) return {};
  Searched found;
  std::set<uint64_t> seen;
  for (uint64_t at = start + 16; at + 16 <= end && number_at(at, 2);) {
    const uint64_t number = number_at(at, 2), bytes = number_at(at + 8, format.size_bytes);
    if (bytes > end - at - 16 || !seen.insert(number).second) return found;
    if (number == wanted && bytes == size) found.value = file.subspan(at + 16, size);
    at += 16 + bytes + -bytes % 8;
  }
  found.is_sound = found.value.has_value();
  return found;
}

void test(Bytes input) {
  Choices choices(input);
  Layout layout;
  layout.contiguous = true;
  layout.heap = {512 * choices.below(2), 2 << choices.below(3), 2 << choices.below(3)};
  const Items items{choices.between(1, 8), choices.one_in(2)};
  const int64_t rows = choices.between(1, 64), width = 8 + layout.heap.address_bytes;
  const ReadHints hints{uint64_t{16} << choices.below(12), uint64_t{64} << choices.below(12), 4};
  Axis axis{.is_range = false, .runs = {}, .out_stride = 1};
  std::vector<int64_t> wanted;
  for (int run = 0; run < 2; ++run) {
    const int64_t start = choices.below(rows), count = choices.between(0, rows - start);
    axis.runs.push_back({start, count, std::ssize(wanted)});
    for (int64_t i = 0; i < count; ++i) wanted.push_back(start + i);
  }
  axis.out_length = std::ssize(wanted);
  const Bytes file = choices.rest();
  if (std::ssize(file) < rows * width) return;

  const PartEntry part[] = {{rows, 0, 0, 0, 0, 0, 0, 0, 0}};
  const auto files = std::make_shared<OneFile>(file, hints);
  const Index index({rows}, width, {layout}, part, {}, {}, files, items);
  std::vector<uint8_t> times_given(wanted.size() + 1);
  std::vector<Request> requests{{&index, {axis}, times_given.data()}};
  HeapRead read(requests);
  Job job(std::move(requests), 1, [&] { return read.sequel(1); });
  job.start(true);
  const auto search = [&](int64_t row) {
    return search_naively(file, row * width, layout.heap, items.size);
  };
  try {
    while (!job.wait_briefly()) {
    }
  } catch (const Fault& fault) {
    expect(fault.kind == Fault::Kind::kCorrupt && fault.path == "input", "damage is named");
    expect(!std::ranges::all_of(wanted, [&](int64_t row) { return search(row).is_sound; }),
           "a sound heap is read");
    return;
  }
  read.hand_over([&](const HeapRead::Value& value) {
    ++*value.place;
    const auto expected = search(wanted[value.place - times_given.data()]).value;
    expect(expected && same({value.content, value.count * items.size}, *expected),
           "each value is the naive reader's");
  });
  expect(std::ranges::count(times_given, 1) == std::ssize(wanted), "each place gets one value");
}

}  // namespace
}  // namespace h5fast::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  h5fast::fuzz::test({data, size});
  return 0;
}
