#include "codecs/blosc_frame.h"

#include <algorithm>
#include <string_view>

#include "base/errors.h"
#include "codecs/blosc.h"

namespace h5fast {
namespace {

// Places in the header.
constexpr size_t kMagic = 2, kHeaderLength = 11, kFrameLength = 16, kDecodedSize = 30;
constexpr size_t kVersion = 25, kKind = 26, kStoredSize = 39, kItemSize = 48, kChunkSize = 58;
constexpr size_t kFilterCount = 70, kMetalayers = 91;
// The codes of six filters and the compressor stand in the header, and again in each chunk's.
constexpr size_t kCodes = 71, kCodesInChunk = 16, kCodeCount = 7;
// In the trailer, which ends with its own length and a fingerprint.
constexpr size_t kLateMetalayers = 6, kTrailerLengthFromEnd = 23;

constexpr size_t kMostIndexBytes = 1 * kMiB;
// An index entry is a little-endian offset, or has one of these top bytes.
constexpr uint8_t kAllZeros = 0x81, kAllNans = 0x82;

[[noreturn]] void damaged() { corrupt("the Blosc2 frame is damaged"); }

Bytes slice(Bytes bytes, size_t at, size_t size) {
  if (at > bytes.size() || size > bytes.size() - at) damaged();
  return bytes.subspan(at, size);
}

uint64_t number(Bytes bytes, size_t at, int size) {
  return load_big_endian(slice(bytes, at, size).data(), size);
}

// A number that follows msgpack's byte for its type.
uint64_t tagged(Bytes bytes, size_t at, uint8_t tag, int size) {
  if (number(bytes, at, 1) != tag) damaged();
  return number(bytes, at + 1, size);
}

std::string_view text(Bytes bytes, size_t at, size_t size) {
  return {reinterpret_cast<const char*>(slice(bytes, at, size).data()), size};
}

// Walks the map at `at`, from short names to the places of layers. Returns the tiling's, or 0.
size_t find_tiling(Bytes bytes, size_t at) {
  size_t found = 0;
  uint64_t count = tagged(bytes, at, 0xde, 2);
  for (at += 3; count > 0; --count) {
    const uint64_t length = number(bytes, at, 1) ^ 0xa0;
    if (length > 31) damaged();
    const std::string_view name = text(bytes, at + 1, length);
    const size_t place = tagged(bytes, at + 1 + length, 0xd2, 4);
    if (!found && (name == "b2nd" || name == "caterva")) found = place;
    at += 1 + length + 5;
  }
  return found;
}

// Decoding needs none of this. But h5py fails on damage to it, and so should `verify`.
void check_the_rest(Bytes header, Bytes index) {
  const auto is_known = [](uint8_t filter) { return filter <= 4 || filter / 32 == 1; };
  if (number(header, kVersion, 1) % 16 > 3 || number(header, kKind, 1) != 0 ||
      number(header, kFilterCount, 1) > 6 ||
      !std::ranges::all_of(slice(header, kCodes, 6), is_known)) {
    damaged();
  }
  const bool has_dictionary = number(index, 31, 1) % 2;
  if (number(index, 3, 1) != 8 || has_dictionary) damaged();
  const size_t length = tagged(index, index.size() - kTrailerLengthFromEnd, 0xce, 4);
  find_tiling(slice(index, index.size() - length, length), kLateMetalayers);
}

}  // namespace

BloscFrame::BloscFrame(Bytes in) {
  if (text(in, kMagic, 8) != std::string_view("b2frame", 8)) damaged();
  if (number(in, kFrameLength, 8) != in.size()) damaged();
  header_ = slice(in, 0, number(in, kHeaderLength, 4));
  chunks_ = slice(in, header_.size(), number(header_, kStoredSize, 8));
  decoded_size_ = number(header_, kDecodedSize, 8);
  const size_t chunk_size = number(header_, kChunkSize, 4);  // 0 if they differ
  chunk_size_ = std::min(chunk_size, decoded_size_);
  item_size_ = static_cast<int32_t>(number(header_, kItemSize, 4));
  const Bytes index = in.subspan(header_.size() + chunks_.size());
  const size_t index_size = blosc_chunk_size(index);
  if (item_size_ <= 0 || index_size > kMostIndexBytes) damaged();
  index_.resize(index_size);
  decode_blosc_chunk(index, index_);

  // Damage to the codes does not pass for a plugin, since it would have to be in both places.
  const Bytes codes = slice(header_, kCodes, kCodeCount);
  for (size_t i = 0; names_blosc_plugin(codes) && i < index_.size() / 8; ++i) {
    const Bytes stored = chunk(i);
    if (!stored.empty() && std::ranges::equal(codes, slice(stored, kCodesInChunk, kCodeCount))) {
      not_ours("its Blosc2 frames need a plugin, such as ZFP, NDLZ or NDCELL");
    }
  }
  check_the_rest(header_, index);
  size_t total = 0;
  for (size_t i = 0; i < index_.size() / 8; ++i) {
    const size_t size = size_of(chunk(i));
    if (chunk_size && size > chunk_size) damaged();
    total += size;
  }
  if (total != decoded_size_ || std::max(total, chunk_size) > INT32_MAX) damaged();
}

Bytes BloscFrame::tiling_layer() const {
  const size_t place = find_tiling(header_, kMetalayers);
  return place ? slice(header_, place + 5, tagged(header_, place, 0xc6, 4)) : Bytes();
}

Bytes BloscFrame::chunk(size_t i) const {
  const uint64_t offset = __builtin_bswap64(number(index_, 8 * i, 8));
  if (offset >> 56 == kAllZeros) return {};
  if (offset >> 56 == kAllNans) not_ours("its Blosc2 frames stand for NaNs without storing them");
  if (offset >= chunks_.size()) damaged();
  return chunks_.subspan(offset);
}

size_t BloscFrame::size_of(Bytes chunk) const {
  return chunk.empty() ? chunk_size_ : blosc_chunk_size(chunk);
}

}  // namespace h5fast
