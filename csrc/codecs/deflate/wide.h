// Parsing a whole deflate block in 64 lanes, one in each word of two AVX-512 vectors.
//
// Lanes are guessed and believed as in lanes.h. But a vector cannot look up a large table, so these
// use the order of canonical codes instead: with its first bit on top, a longer code is a larger
// number. A few comparisons give a code's length, and its rank among those of that length gives its
// symbol, from a table that fits in registers. So no code is unusual.
//
// A turn is up to two literals and then any token. A lane is *stuck*, and takes empty turns, once
// it has come to the end of a block or of the input.
#pragma once

#include "codecs/deflate/lanes.h"

#ifdef H5FAST_AVX512

namespace h5fast::deflate {

class WideRound {
 public:
  static constexpr size_t kLanes = 64;
  // In less, too much goes on the turns where lanes overlap. In more, a lane's offset overflows.
  static constexpr size_t kLeastBits = kLanes * 512, kMostBits = kLanes * 6 * kKiB;

  // The codes must be whole. A token starts at bit `at`, after `done` bytes
  // of output, and the lanes share the next `bits`, which the input has.
  H5FAST_AVX512 void parse(const Codes& codes, Bytes in, size_t at, size_t bits, size_t done);

  size_t turns() const { return turns_; }

  // The bit at which a turn starts. That of `turns()` is where the last one ends.
  size_t start(size_t lane, size_t turn) const {
    return origin_ + lane * spacing_ + rows_[turn].at[lane];
  }

  Step step(size_t lane, size_t turn) const {
    // Interleaving works within 16 bytes, which puts the lanes in this order.
    const auto& step =
        rows_[turn].steps[lane / 32 * 32 + lane % 8 / 2 * 8 + lane % 32 / 8 * 2 + lane % 2];
    return {step.literals, step.literals[3], rows_[turn].repeats[lane], step.length, step.distance};
  }

 private:
  static constexpr size_t kMostTurns = 320;  // enough for a block of zlib's that is all matches

  struct alignas(64) Row {
    struct {
      uint8_t literals[4];  // the last is their count
      uint16_t length, distance;
    } steps[kLanes];
    uint16_t at[kLanes];  // from the byte in which the lane starts
    uint8_t repeats[kLanes];
  };

  Row rows_[kMostTurns + 1];
  size_t origin_, spacing_, turns_;
};

}  // namespace h5fast::deflate

#endif
