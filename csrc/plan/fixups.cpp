#include "plan/fixups.h"

#include <algorithm>

namespace h5fast {
namespace {

template <class Word>
void swap_words(uint8_t* at, int64_t count, Word (*swapped)(Word)) {
  for (int64_t i = 0; i < count; ++i, at += sizeof(Word)) {
    Word word;
    std::memcpy(&word, at, sizeof word);
    word = swapped(word);
    std::memcpy(at, &word, sizeof word);
  }
}

void apply(Fixup::Kind kind, uint8_t* at, int64_t size, int64_t count) {
  if (kind == Fixup::kSwapBytes) {
    if (size == 2) return swap_words(at, count, +[](uint16_t w) { return __builtin_bswap16(w); });
    if (size == 4) return swap_words(at, count, +[](uint32_t w) { return __builtin_bswap32(w); });
    if (size == 8) return swap_words(at, count, +[](uint64_t w) { return __builtin_bswap64(w); });
  }
  for (int64_t i = 0; i < count; ++i, at += size) {
    uint8_t* end = at + size;
    if (kind == Fixup::kSwapBytes) {
      std::reverse(at, end);
    } else if (kind == Fixup::kZeroAfterNul) {
      std::fill(std::find(at, end, 0), end, 0);
    } else {
      while (end > at && end[-1] == ' ') *--end = 0;
    }
  }
}

}  // namespace

std::vector<Fixup> select_fixups(const std::vector<Fixup>& all, int64_t offset, int64_t size,
                                 bool native_order) {
  std::vector<Fixup> selected;
  for (const Fixup& fixup : all) {
    if (fixup.kind == Fixup::kSwapBytes && !native_order) continue;
    const int64_t first = ceil_div(std::max<int64_t>(offset - fixup.offset, 0), fixup.size);
    const int64_t last = std::min(fixup.count, (offset + size - fixup.offset) / fixup.size);
    if (first < last) {
      selected.push_back(
          {fixup.kind, fixup.offset + first * fixup.size - offset, fixup.size, last - first});
    }
  }
  return selected;
}

void apply_fixups(const std::vector<Fixup>& fixups, int64_t element_size, MutableBytes elements) {
  for (const auto& [kind, offset, size, count] : fixups) {
    if (size * count == element_size) {
      apply(kind, elements.data(), size, std::ssize(elements) / size);
      continue;
    }
    for (size_t at = offset; at < elements.size(); at += element_size) {
      apply(kind, &elements[at], size, count);
    }
  }
}

}  // namespace h5fast
