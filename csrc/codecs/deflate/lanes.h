// Parsing several stretches of one deflate block at once, with no branch on what they hold.
//
// In measured data, whether a literal or a match comes next is a coin toss. A parser that branches
// on it is mostly recovering from wrong guesses, and one that does not is mostly waiting for its
// last table lookup. Several such parsers, called *lanes*, fill each other's waits.
//
// Only the first lane starts where a token is known to. The others start anywhere and read nonsense
// at first, but Huffman codes soon fall into step. A lane is believed only from a bit at which the
// true parse arrives too: from there on the two cannot differ.
//
// A lane goes in *turns* of four lookups: up to four literals, or up to two and then a match.
#pragma once

#include "codecs/deflate/codes.h"
#include "codecs/vectors.h"

#ifdef H5FAST_AVX2

namespace h5fast::deflate {

constexpr size_t kLanes = 8;
// Longer rounds waste less where lanes meet, and more past the end of a block.
constexpr size_t kAimedTurns = 96, kMostTurns = 2 * kAimedTurns;
constexpr size_t kTurnsAtATime = 8, kTurnRoom = kMostTurns + kTurnsAtATime;

// A lane runs this far into the next one's stretch, by when that one is usually in step.
constexpr size_t kOverlapBits = 48;
// A turn without a match still loads 16 bytes: old ones, so that it waits for no store.
constexpr size_t kIdleDistance = 2 * kKiB;

// What a turn writes: `literal_count` of four `literals`, then a match, perhaps of length 0.
struct Step {
  const void* literals;
  size_t literal_count, repeat;  // the latter is the place in kRepeats
  ptrdiff_t length, distance;
};

struct Steps {
  uint32_t literals[kTurnRoom];
  struct {
    uint8_t literal_count, repeat;
    uint16_t length;
  } sizes[kTurnRoom];
  uint32_t distances[kTurnRoom];

  Step operator()(size_t i) const {
    return {literals + i, sizes[i].literal_count, sizes[i].repeat, sizes[i].length, distances[i]};
  }
};

class Lane {
 public:
  // The bit at which each turn starts, from the round's origin; then where the last one ends.
  std::span<const uint32_t> starts() const { return {at_, turns_ + 1}; }

  // Whether it stopped before the end of a block, or before bits that are no token.
  bool stopped() const { return stopped_; }

  // Its turns from `first` on. Those without a match get `idle_distance`.
  H5FAST_AVX2 void spell_out(size_t first, uint32_t idle_distance, Steps& steps) const;

 private:
  friend class Round;

  uint32_t at_[kTurnRoom];
  // The entry of a turn's lookup i is in [i % 2][turn][i / 2], which suits `spell_out`.
  TableEntry entries_[2][kTurnRoom][2];
  uint32_t length_bits_[kTurnRoom], distance_bits_[kTurnRoom];
  size_t turns_;
  bool stopped_;
};

class Round {
 public:
  static constexpr size_t kLeastBits = 2048;

  // Forgets what the last stream was like.
  void reset() { spacing_ = 16 * kAimedTurns; }

  // A token starts at bit `at`, and at least kLeastBits follow it.
  H5FAST_AVX2 void parse(const Codes& codes, Bytes in, size_t at);

  size_t origin() const { return origin_; }
  std::span<const Lane> lanes() const { return lanes_; }

 private:
  H5FAST_AVX2 void take_turns(const Codes& codes, const uint8_t* in, size_t first);
  H5FAST_AVX2 void redo_unusual(const Codes& codes, const uint8_t* in, size_t turn);

  Lane lanes_[kLanes];
  size_t origin_, spacing_;
};

}  // namespace h5fast::deflate

#endif
