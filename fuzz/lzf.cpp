// The LZF decoders against each other, and against one that goes byte by byte.
#include "stored_chunk.h"

namespace h5fast::fuzz {
namespace {

std::optional<std::vector<uint8_t>> decode_naively(Bytes in) {
  std::vector<uint8_t> out;
  for (size_t at = 0; at < in.size();) {
    const size_t control = in[at++];
    if (control < 32) {
      if (control + 1 > in.size() - at) return {};
      for (size_t i = 0; i <= control; ++i) out.push_back(in[at++]);
      continue;
    }
    size_t length = control >> 5;
    if (length == 7 && at < in.size()) length += in[at++];
    if (at == in.size()) return {};
    const size_t distance = (control % 32 << 8) + in[at++] + 1;
    if (distance > out.size()) return {};
    for (size_t i = 0; i < length + 2; ++i) out.push_back(out[out.size() - distance]);
  }
  return out;
}

void test(Bytes input) {
  const Codec* const allowed[] = {&kLzf};
  StoredChunk chunk(input, allowed, 1);
  const auto expected = decode_naively(chunk.bytes);
  // Few mutated streams would have just the size that the input states.
  if (expected && !expected->empty() && expected->size() < kMiB && chunk.size % 4 != 3) {
    chunk.size = expected->size();
  }
  const auto decoded = decode_both_ways(chunk);
  expect(decoded.has_value() == (expected && expected->size() <= chunk.size),
         "just the sound streams that fit are accepted");
  expect(!decoded || same(*decoded, *expected), "the bytes are the naive decoder's");
}

}  // namespace
}  // namespace h5fast::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  h5fast::fuzz::test({data, size});
  return 0;
}
