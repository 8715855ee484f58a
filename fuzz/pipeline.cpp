// Any filters in any order under any mask; and that what is encoded decodes to the same.
#include "stored_chunk.h"

namespace h5fast::fuzz {
namespace {

void test_scratch_output(const StoredChunk& chunk, Bytes expected) {
  const Bytes decoded = Pipeline(chunk.filters).decode(chunk.bytes, chunk.mask, chunk.size);
  expect(same(decoded, expected), "scratch memory gets the same bytes as a target");
}

void test_round_trip(StoredChunk chunk) {
  const Bytes original = chunk.bytes;
  std::erase_if(chunk.filters, [](const Filter& filter) { return !filter.codec->encode; });
  // As a level or an element size. High levels take long, and test nothing of ours.
  for (Filter& filter : chunk.filters) {
    filter.parameters = {1 +
                         parameter(filter.parameters, 0) % (filter.codec == &kShuffle ? 40 : 3)};
  }
  const std::vector<uint8_t> encoded = Pipeline(chunk.filters).encode(original);
  chunk.bytes = encoded;
  chunk.size = original.size();
  chunk.mask = 0;
  const auto decoded = decode_both_ways(chunk);
  expect(decoded && same(*decoded, original), "decoding undoes encoding");
}

// Comparing the two ways shows nothing unless they differ. Each case takes another kernel.
void test_that_each_tuned_kernel_runs() {
  // As LZF, these bytes are 128 literals of 31 bytes.
  std::vector<uint8_t> bytes(4096);
  for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = i % 32 ? i * i / 7 : 30;
  const std::vector<uint8_t> summed = kFletcher32.encode({}, bytes);
  const std::pair<Filter, Bytes> cases[] = {{{&kLzf, {}}, bytes},
                                            {{&kFletcher32, {}}, summed},
                                            {{&kShuffle, {8}}, bytes},
                                            {{&kShuffle, {12}}, bytes},
                                            {{&kBitshuffle, {0, 0, 4}}, bytes}};
  StoredChunk chunk({}, all_codecs(), 1);
  chunk.size = bytes.size();
  for (const auto& [filter, stored] : cases) {
    chunk.filters = {filter};
    chunk.bytes = stored;
    expect(decode_both_ways(chunk).has_value(), "a sound chunk decodes");
    expect(tuned_kernel_ran == cpu_has_tuned_kernels(), "its tuned kernel runs");
  }
}

}  // namespace
}  // namespace h5fast::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace h5fast::fuzz;
  [[maybe_unused]] static const bool once = (test_that_each_tuned_kernel_runs(), true);
  const StoredChunk chunk({data, size}, h5fast::all_codecs(), 5);
  if (const auto decoded = decode_both_ways(chunk)) test_scratch_output(chunk, *decoded);
  if (!chunk.bytes.empty()) test_round_trip(chunk);
  return 0;
}
