// Our own decoder of a raw deflate stream (RFC 1951), for data on which libdeflate mispredicts.
//
// It reads each block's codes (`codes.h`), parses stretches of the block side by side (`lanes.h`),
// and then writes their tokens in order. It is fast because neither parsing nor writing branches
// on whether a token is a literal or a match.
//
// It accepts only streams that libdeflate accepts, and gives the same bytes. It may decline any.
#pragma once

#include <optional>

#include "base/bytes.h"

namespace h5fast::deflate {

struct StreamSizes {
  size_t stored, decoded;
};

enum class Effort { kWhereFaster, kAlways };

// It passes no verdict on a stream. It returns nothing for one that is damaged, has incomplete
// codes or is too long for `out`; on a CPU without AVX2; and where libdeflate would be faster. It
// may write to all of `out`.
std::optional<StreamSizes> decode_in_lanes(Bytes in, MutableBytes out, Effort effort);

}  // namespace h5fast::deflate
