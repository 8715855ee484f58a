// A stored chunk as the decoder targets take it from their input, which seeds.py writes:
//
//   u24 decoded size, u8 mask, u8 filter count, then for each filter u16 id, u8 parameter count and
//   u32 parameters; then the stored bytes.
#pragma once

#include <optional>
#include <vector>

#include "base/errors.h"
#include "base/pool.h"
#include "codecs/pipeline.h"
#include "codecs/vectors.h"
#include "harness.h"

namespace h5fast::fuzz {

struct StoredChunk {
  // An id that is not `allowed` picks one that is.
  StoredChunk(Bytes input, std::span<const Codec* const> allowed, int most_filters) {
    Choices choices(input);
    size = std::max<size_t>(choices.number(3) % (2 * kMiB), 1);
    mask = static_cast<uint32_t>(choices.number(1));
    filters.resize(std::clamp<int64_t>(choices.number(1), 1, most_filters));
    for (Filter& filter : filters) {
      const int id = static_cast<int>(choices.number(2));
      filter.codec = find_codec(id);
      if (!std::count(allowed.begin(), allowed.end(), filter.codec)) {
        filter.codec = allowed[id % allowed.size()];
      }
      filter.parameters.resize(choices.below(16));
      for (uint32_t& value : filter.parameters) value = static_cast<uint32_t>(choices.number(4));
    }
    if (most_filters == 1) mask = 0;
    bytes = choices.rest();
  }

  size_t size;
  uint32_t mask;
  std::vector<Filter> filters;
  Bytes bytes;
};

// Decodes twice: with tuned kernels on two threads, and with portable ones on one. The outputs
// start out different, so a byte that is never written shows too. Nothing if the chunk is refused.
inline std::optional<Bytes> decode_both_ways(const StoredChunk& chunk) {
  static Fenced input, outputs[2];
  const Pipeline pipeline(chunk.filters);
  std::optional<Bytes> results[2];
  for (const bool tuned : {false, true}) {
    tuned_kernels = tuned && cpu_has_tuned_kernels();
    tuned_kernel_ran = false;
    threads_for_chunk = 1 + tuned;
    const bool fence_after = tuned || chunk.bytes.size() % 2;
    const MutableBytes stored = input.get(chunk.bytes.size(), fence_after);
    std::copy(chunk.bytes.begin(), chunk.bytes.end(), stored.begin());
    const MutableBytes out = outputs[tuned].get(chunk.size, fence_after);
    std::memset(out.data(), tuned ? 0x55 : 0xaa, out.size());
    try {
      results[tuned] = pipeline.decode(stored, chunk.mask, chunk.size, out);
    } catch (const Fault& fault) {
      expect(fault.kind == Fault::Kind::kCorrupt || fault.kind == Fault::Kind::kNotOurs,
             "the bytes are blamed");
    }
    expect(tuned || !tuned_kernel_ran, "the portable way takes no tuned kernel");
    expect(same(stored, chunk.bytes), "the input is left alone");
  }
  expect(results[0].has_value() == results[1].has_value(), "both ways refuse the same chunks");
  if (!results[0]) return {};
  expect(same(*results[0], *results[1]), "both ways give the same bytes");
  pipeline.check_size(chunk.bytes, chunk.mask, results[0]->size());
  return results[0];
}

}  // namespace h5fast::fuzz
