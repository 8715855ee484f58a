// Filter 32015: one Zstandard frame, which states its content size.
#include "base/errors.h"
#include "base/per_thread.h"
#include "codecs/codec.h"
#include "codecs/libraries.h"

namespace h5fast {
namespace {

PerThread<std::unique_ptr<ZSTD_DCtx, FreedBy<ZSTD_freeDCtx>>> decoders;

size_t most_decoded(Parameters, Bytes in) {
  const auto stated = ZSTD_getFrameContentSize(in.data(), in.size());
  // "Unknown" and "error" are the two largest numbers.
  if (stated > in.size() * kZstdExpansion) corrupt("the zstd frame states no possible size");
  return stated;
}

Bytes decode(Parameters parameters, Bytes in, MutableBytes out) {
  const size_t size = most_decoded(parameters, in);
  if (size > out.size()) corrupt("the zstd frame holds too much");
  decode_zstd_frame(in, out.first(size));
  return out.first(size);
}

std::vector<uint8_t> encode(Parameters parameters, Bytes in) {
  std::vector<uint8_t> out(ZSTD_compressBound(in.size()));
  const int level = static_cast<int>(parameter(parameters, 0, 3));
  const size_t size = ZSTD_compress(out.data(), out.size(), in.data(), in.size(), level);
  if (ZSTD_isError(size)) throw std::runtime_error(ZSTD_getErrorName(size));
  out.resize(size);
  return out;
}

}  // namespace

void decode_zstd_frame(Bytes in, MutableBytes out) {
  auto& state = decoders.get();
  if (!state) state.reset(ZSTD_createDCtx());
  if (!state) throw std::bad_alloc();
  const size_t size =
      ZSTD_decompressDCtx(state.get(), out.data(), out.size(), in.data(), in.size());
  if (ZSTD_isError(size) || size != out.size()) corrupt("the zstd frame is damaged");
}

const Codec kZstd{32015, "zstd", most_decoded, decode, encode};

}  // namespace h5fast
