// The one interface behind which every HDF5 filter stands, and the table of them.
//
// A *codec* is our code for one filter. A chunk's *stored* bytes are those in the file, and its
// *decoded* bytes are those with the filter undone. Stored bytes and parameters come from the file,
// so a codec trusts neither. It keeps nothing from one chunk that could change the next one's
// result, and any number of threads may call it at once.
//
// To add a filter, define its `Codec` in a new file of this folder, and name it in H5FAST_CODECS.
// The build finds the file, and Python takes its list of native filters from the table.
#pragma once

#include <array>
#include <vector>

#include "base/bytes.h"

namespace h5fast {

// A filter's `cd_values`. They come from the file, so any may be absent or absurd.
using Parameters = std::span<const uint32_t>;

inline uint32_t parameter(Parameters parameters, size_t i, uint32_t otherwise = 0) {
  return i < parameters.size() ? parameters[i] : otherwise;
}

struct Codec {
  static constexpr int kVaries = -1;

  int id;
  const char* name;

  // The most that `in` can decode to. Asked before memory is set aside, so that a small chunk
  // cannot claim much. Null if `decode` needs no memory, because it returns a part of `in`.
  size_t (*most_decoded)(Parameters, Bytes in);

  // Returns the decoded bytes. Never touches a byte outside `in` and `out`; calls `corrupt` if the
  // stream is damaged or does not fit in `out`.
  Bytes (*decode)(Parameters, Bytes in, MutableBytes out);

  // Null for filters that h5fast only reads.
  std::vector<uint8_t> (*encode)(Parameters, Bytes in) = nullptr;

  // Stored size less decoded size, or kVaries.
  int growth = kVaries;

  // What `decode` does with stored bytes that lack their end: it calls `corrupt`, gives the first
  // of the right bytes, or gives other bytes.
  enum IfCut { kFails, kShortens, kScrambles } if_cut = kFails;
};

// The table. It is a macro so that one list both declares the codecs and collects them.
#define H5FAST_CODECS \
  kDeflate, kShuffle, kFletcher32, kLzf, kLz4, kBitshuffle, kZstd, kBlosc, kBlosc2

extern const Codec H5FAST_CODECS;

inline std::span<const Codec* const> all_codecs() {
  static constexpr auto kAll = [](auto&... codec) { return std::array{&codec...}; }(H5FAST_CODECS);
  return kAll;
}

// Null if there is none.
inline const Codec* find_codec(int id) {
  for (const Codec* codec : all_codecs()) {
    if (codec->id == id) return codec;
  }
  return nullptr;
}

}  // namespace h5fast
