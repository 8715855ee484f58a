// The two Blosc filters: chunk headers, frames and b2nd tiles.
#include "codecs/blosc.h"

#include "stored_chunk.h"

namespace h5fast::fuzz {
namespace {

// The library's state outlives a chunk. This one has two shuffled elements, in a stream left raw.
void test_that_nothing_was_left_behind() {
  // clang-format off
  const uint8_t chunk[] = {2, 1, 0x31, 4,  8, 0, 0, 0,  8, 0, 0, 0,  32, 0, 0, 0,
                           20, 0, 0, 0,  8, 0, 0, 0,  1, 5, 2, 6, 3, 7, 4, 8};
  // clang-format on
  const uint8_t expected[] = {1, 2, 3, 4, 5, 6, 7, 8};
  uint8_t out[8];
  decode_blosc_chunk(chunk, out);
  expect(same(out, expected), "a sound chunk decodes after any other");
}

}  // namespace
}  // namespace h5fast::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace h5fast;
  const Codec* const allowed[] = {&kBlosc, &kBlosc2};
  fuzz::decode_both_ways({{data, size}, allowed, 1});
  // Not always, so that inputs also meet what other inputs left.
  if (size % 2) fuzz::test_that_nothing_was_left_behind();
  return 0;
}
