// The LZ4 and bitshuffle filters: their block framing, and the bit transposition.
#include "stored_chunk.h"

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace h5fast;
  const Codec* const allowed[] = {&kLz4, &kBitshuffle};
  fuzz::decode_both_ways({{data, size}, allowed, 1});
  return 0;
}
