// Filter 1: one zlib stream, with its Adler-32 verified. Bytes after it are ignored.
//
// Our own decoder takes the streams on which it is faster. libdeflate takes all others, and alone
// may call one damaged.
#include <libdeflate.h>

#include <algorithm>

#include "base/counters.h"
#include "base/errors.h"
#include "base/per_thread.h"
#include "codecs/codec.h"
#include "codecs/deflate/encoder.h"
#include "codecs/deflate/stream.h"

namespace h5fast {
namespace {

PerThread<std::unique_ptr<libdeflate_decompressor, FreedBy<libdeflate_free_decompressor>>> decoders;

// Two bits can stand for a match of 258 bytes.
size_t most_decoded(Parameters, Bytes in) { return in.size() * 1032; }

std::optional<Bytes> decode_ourselves(Bytes in, MutableBytes out) {
  // Deflate, a window of at most 32 KiB, and no dictionary.
  if (in.size() < 6 || (in[0] & 0x8f) != 8 || in[1] & 0x20 || load_big_endian(&in[0], 2) % 31) {
    return {};
  }
  const auto sizes =
      deflate::decode_in_lanes(in.subspan(2, in.size() - 6), out, deflate::Effort::kWhereFaster);
  if (!sizes || load_big_endian(&in[2 + sizes->stored], 4) !=
                    libdeflate_adler32(1, out.data(), sizes->decoded)) {
    return {};
  }
  count(counters.streams_in_lanes, 1);
  return out.first(sizes->decoded);
}

Bytes decode(Parameters, Bytes in, MutableBytes out) {
  if (const auto decoded = decode_ourselves(in, out)) return *decoded;
  auto& state = decoders.get();
  if (!state) state.reset(libdeflate_alloc_decompressor());
  if (!state) throw std::bad_alloc();
  size_t used = 0, size = 0;
  const auto result = libdeflate_zlib_decompress_ex(state.get(), in.data(), in.size(), out.data(),
                                                    out.size(), &used, &size);
  if (result == LIBDEFLATE_INSUFFICIENT_SPACE) corrupt("the deflate stream holds too much");
  if (result != LIBDEFLATE_SUCCESS) corrupt("the deflate stream is damaged");
  return out.first(size);
}

std::vector<uint8_t> encode(Parameters parameters, Bytes in) {
  // libdeflate is faster on small chunks, where building the codes is much of the work.
  if (parameter(parameters, 0) == 1 && in.size() >= 32 * kKiB) return deflate::encode_quickly(in);
  const std::unique_ptr<libdeflate_compressor, FreedBy<libdeflate_free_compressor>> state(
      libdeflate_alloc_compressor(std::min(parameter(parameters, 0, 4), 12u)));
  if (!state) throw std::bad_alloc();
  std::vector<uint8_t> out(libdeflate_zlib_compress_bound(state.get(), in.size()));
  out.resize(libdeflate_zlib_compress(state.get(), in.data(), in.size(), out.data(), out.size()));
  return out;
}

}  // namespace

const Codec kDeflate{1, "deflate", most_decoded, decode, encode};

}  // namespace h5fast
