// Our deflate decoder against libdeflate, on raw streams, so that no checksum hides a difference.
//
// The first byte says whether the rest is a stream, or a recipe for data that is then compressed,
// by libdeflate or by our own encoder. Each stream is decoded with the wide lanes and without.
#include <libdeflate.h>

#include <string_view>
#include <vector>

#include "base/counters.h"
#include "base/cpu.h"
#include "codecs/deflate/encoder.h"
#include "codecs/deflate/stream.h"
#include "harness.h"

namespace h5fast::fuzz {
namespace {

constexpr size_t kMostDecoded = 256 * kKiB;

// Returns whether ours decoded it.
bool compare_once(Bytes stream, size_t variant) {
  static libdeflate_decompressor* const library = libdeflate_alloc_decompressor();
  static std::vector<uint8_t> expected(kMostDecoded);
  static Fenced input, output;
  size_t stored = 0, decoded = 0;
  const bool sound =
      libdeflate_deflate_decompress_ex(library, stream.data(), stream.size(), expected.data(),
                                       expected.size(), &stored, &decoded) == LIBDEFLATE_SUCCESS;

  const bool fence_after = variant % 4 != 0;
  const MutableBytes in = input.get(stream.size(), fence_after);
  std::ranges::copy(stream, in.begin());
  const auto decode = [&](size_t room) {
    const MutableBytes out = output.get(room, fence_after);
    std::memset(out.data(), 0x55, room);
    const auto sizes = deflate::decode_in_lanes(in, out, deflate::Effort::kAlways);
    expect(!sizes || sound, "ours accepts only what libdeflate does");
    expect(!sizes || (sizes->stored == stored && sizes->decoded <= room &&
                      same(out.first(sizes->decoded), {expected.data(), decoded})),
           "both give the same bytes");
    return sizes.has_value();
  };
  if (!sound) return decode(variant * 256);
  if (decoded > variant) decode(decoded - variant - 1);
  return decode(decoded);
}

bool compare(Bytes stream, size_t variant) {
  wide_kernels = false;
  const bool decoded = compare_once(stream, variant);
  wide_kernels = cpu_has_wide_kernels();
  expect(!wide_kernels || compare_once(stream, variant) == decoded,
         "both widths take the same streams");
  return decoded;
}

std::vector<uint8_t> cook(Choices choices) {
  std::vector<uint8_t> data;
  for (uint64_t noise = 1; !choices.rest().empty() && data.size() < 80 * kKiB;) {
    const size_t length = choices.between(1, 256) << choices.below(4);
    const size_t distance = choices.between(1, 256) << choices.below(8);
    const bool repeats = choices.one_in(3) && distance <= data.size();
    const int base = choices.below(256), spread = choices.between(1, 256);
    for (size_t i = 0; i < length; ++i) {
      noise = noise * 6364136223846793005 + 1;
      // Skewed, so that some codes are long.
      const int fresh = base + ((noise >> 40) % spread >> __builtin_clzll(noise | 1) % 8);
      data.push_back(repeats ? data[data.size() - distance] : fresh);
    }
  }
  return data;
}

std::vector<uint8_t> pack(Bytes data, size_t packer) {
  static libdeflate_compressor* const packers[] = {libdeflate_alloc_compressor(1),
                                                   libdeflate_alloc_compressor(4)};
  if (packer < 2) {
    std::vector<uint8_t> stream(libdeflate_deflate_compress_bound(nullptr, data.size()));
    stream.resize(libdeflate_deflate_compress(packers[packer], data.data(), data.size(),
                                              stream.data(), stream.size()));
    return stream;
  }
  static libdeflate_decompressor* const library = libdeflate_alloc_decompressor();
  const std::vector<uint8_t> stream = deflate::encode_quickly(data);
  std::vector<uint8_t> again(data.size());
  expect(libdeflate_zlib_decompress(library, stream.data(), stream.size(), again.data(),
                                    again.size(), nullptr) == LIBDEFLATE_SUCCESS &&
             again == std::vector(data.begin(), data.end()),
         "libdeflate gets back what our encoder was given");
  return {stream.begin() + 2, stream.end() - 4};
}

void test_that_wide_lanes_run() {
  std::vector<uint8_t> data(32 * kKiB);
  for (uint64_t noise = 1; uint8_t& byte : data)
    byte = (noise = noise * 6364136223846793005 + 1) >> 60;
  compare(pack(data, 1), 1);
  expect((counters.wide_rounds > 0) == cpu_has_wide_kernels(), "the wide lanes run");
}

void test(Bytes input) {
  [[maybe_unused]] static const bool once = (test_that_wide_lanes_run(), true);
  Choices choices(input);
  const size_t first = choices.number(1), variant = first / 2;
  if (first % 2 == 0) {
    compare(choices.rest(), variant);
    return;
  }
  std::vector<uint8_t> stream = pack(cook(choices), variant / 4 % 3);
  expect(compare(stream, variant) == cpu_has_tuned_kernels(), "ours decodes what a packer wrote");
  // Streams that the fuzzer makes itself are seldom long enough for the wide lanes.
  stream[std::hash<std::string_view>()(
             {reinterpret_cast<const char*>(input.data()), input.size()}) %
         stream.size()] ^= 1 << variant % 8;
  compare(stream, variant);
}

}  // namespace
}  // namespace h5fast::fuzz

int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  h5fast::fuzz::test({data, size});
  return 0;
}
