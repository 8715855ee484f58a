#include "codecs/deflate/lanes.h"

#ifdef H5FAST_AVX2

namespace h5fast::deflate {
namespace {

// Two literals, then the longest match that the format allows.
constexpr size_t kMostTurnBits = 2 * kTableBits + 48;

// Keeps a value in a register as it is. Compilers otherwise reload, repack or fold these, which
// takes more instructions.
template <class Value>
inline Value pinned(Value value) {
  asm("" : "+r"(value));
  return value;
}

// 2 * index, plus 1 if `entry` is part of a match. Compilers take four instructions for it.
inline size_t second_index(size_t index, uint32_t entry) {
  static_assert(kOfMatch == 1 << 7);
  asm("bt $7, %1; adc %0, %0" : "+r"(index) : "r"(entry) : "cc");
  return index;
}

using Words = uint32_t __attribute__((vector_size(32)));

H5FAST_AVX2 inline void store(void* at, Words words) { std::memcpy(at, &words, sizeof words); }

H5FAST_AVX2 inline Words at_most(Words words, uint32_t most) {
  return Words(_mm256_min_epu32(__m256i(words), _mm256_set1_epi32(most)));
}

// As `Codes::value_of`, for entries in the words' high halves.
H5FAST_AVX2 inline Words values_of(__m256i entries, __m256i bits) {
  const __m256i extra = _mm256_srli_epi32(entries, 28);
  const __m256i prefix = _mm256_srli_epi32(_mm256_slli_epi32(entries, 4), 28);
  const __m256i taken = _mm256_srli_epi32(_mm256_slli_epi32(entries, 10), 26);
  bits = _mm256_andnot_si256(_mm256_sllv_epi32(_mm256_set1_epi32(-1), taken), bits);
  return Words(_mm256_sllv_epi32(prefix, extra) |
               _mm256_srlv_epi32(bits, _mm256_sub_epi32(taken, extra)));
}

}  // namespace

void Lane::spell_out(size_t first, uint32_t idle_distance, Steps& steps) const {
  const __m256i low_bytes = _mm256_set1_epi16(0xff), ones = _mm256_set1_epi8(1);
  for (size_t i = 0, count = turns_ - first; i < count; i += 8) {
    const __m256i even = load32(entries_[0] + first + i), odd = load32(entries_[1] + first + i);
    const __m256i literals = _mm256_srli_epi16(even, 8) | _mm256_andnot_si256(low_bytes, odd);
    // As signed bytes, these are above 0 for a literal, and below it for a match.
    const __m256i kinds = (even & low_bytes) | _mm256_slli_epi16(odd, 8);
    const __m256i is_literal = _mm256_cmpgt_epi8(kinds, _mm256_setzero_si256());
    const __m256i literal_count =
        _mm256_madd_epi16(_mm256_maddubs_epi16(ones, is_literal), _mm256_set1_epi16(-1));
    const Words is_match = Words(_mm256_srai_epi32(kinds, 31));
    const Words length = at_most(values_of(even, load32(length_bits_ + first + i)), 255) + 3;
    const Words back = values_of(odd, load32(distance_bits_ + first + i));
    store(steps.literals + i, Words(literals));
    store(steps.sizes + i,
          Words(literal_count) | at_most(back, 15) << 8 | (length & is_match) << 16);
    store(steps.distances + i, ((back + 1) & is_match) | (idle_distance & ~is_match));
  }
}

void Round::parse(const Codes& codes, Bytes in, size_t at) {
  origin_ = at / 8 * 8;
  in = in.subspan(at / 8);
  // From here, a lane can take its next turns and still load eight bytes.
  const size_t safe = 8 * (in.size() - 8) - kTurnsAtATime * kMostTurnBits;
  // Whole bytes, since codes that are all eight bits long never fall into step.
  const size_t spacing = std::min(spacing_, safe / kLanes) / 8 * 8;
  for (size_t k = 0; k < kLanes; ++k) {
    lanes_[k].at_[0] = at % 8 + k * spacing;
    lanes_[k].stopped_ = false;
  }
  // The CPU does not foresee where the next round's lanes will start.
  const size_t bytes = kLanes * spacing / 8;
  for (size_t i = bytes; i < std::min(2 * bytes, in.size()); i += 64) __builtin_prefetch(&in[i]);

  size_t turns = 0;
  for (bool gaps = true, room = true; gaps && room && !lanes_[0].stopped_;) {
    take_turns(codes, in.data(), turns);
    turns += kTurnsAtATime;
    gaps = false;
    room = turns < kMostTurns;
    for (size_t k = 0; k < kLanes; ++k) {
      room &= lanes_[k].at_[turns] <= safe;
      if (k) gaps |= lanes_[k - 1].at_[turns] < lanes_[k].at_[0] + kOverlapBits;
    }
  }
  for (Lane& lane : lanes_) {
    if (!lane.stopped_) lane.turns_ = turns;
  }
  spacing_ = (lanes_[0].at_[turns] - lanes_[0].at_[0]) * kAimedTurns / turns;
}

[[gnu::noinline]] void Round::take_turns(const Codes& codes, const uint8_t* in, size_t first) {
  const uint32_t width = pinned(kTableBits);
  for (size_t turn = first; turn < first + kTurnsAtATime; ++turn) {
    // The top bit moves down as bits are taken, and so counts them.
    uint64_t bits[kLanes];
#pragma GCC unroll 8
    for (size_t k = 0; k < kLanes; ++k) {
      bits[k] = bits_at(in, pinned<size_t>(lanes_[k].at_[turn])) | uint64_t{1} << 63;
    }
#pragma GCC unroll 16
    for (size_t i = 0; i < 2 * kLanes; ++i) {
      const size_t k = i % kLanes;
      const uint32_t literal = pinned<uint32_t>(codes.seconds[2 * _bzhi_u64(bits[k], width)]);
      lanes_[k].entries_[i / kLanes][turn][0] = literal;
      bits[k] >>= literal & kBitCount;
    }
    uint32_t flags = 0;
#pragma GCC unroll 8
    for (size_t k = 0; k < kLanes; ++k) {
      Lane& lane = lanes_[k];
      lane.length_bits_[turn] = bits[k];
      const uint32_t third = pinned<uint32_t>(codes.firsts[_bzhi_u64(bits[k], width)]);
      lane.entries_[0][turn][1] = third;
      lane.distance_bits_[turn] = bits[k] >>= third & kBitCount;
      const uint32_t fourth =
          pinned<uint32_t>(codes.seconds[second_index(_bzhi_u64(bits[k], width), third)]);
      lane.entries_[1][turn][1] = fourth;
      lane.at_[turn + 1] = lane.at_[turn] + _lzcnt_u64(bits[k] >> (fourth & kBitCount));
      flags = pinned(flags | third | fourth);
    }
    if (flags & kUnusual) [[unlikely]]
      redo_unusual(codes, in, turn);
  }
}

// Puts one token, read the slow way, in the place of the last two lookups.
[[gnu::noinline]] void Round::redo_unusual(const Codes& codes, const uint8_t* in, size_t turn) {
  unsigned which = 0;
  for (size_t k = 0; k < kLanes; ++k) {
    const auto& entries = lanes_[k].entries_;
    which |= ((entries[0][turn][1] | entries[1][turn][1]) & kUnusual) / kUnusual << k;
  }
  for (; which; which &= which - 1) {
    Lane& lane = lanes_[__builtin_ctz(which)];
    auto& [first, third] = lane.entries_[0][turn];
    auto& [second, fourth] = lane.entries_[1][turn];
    const uint32_t at = lane.at_[turn] + ((first + second) & kBitCount);
    const Token token = codes.unusual_token(bits_at(in, at));
    lane.at_[turn + 1] = at + token.bits;
    if (token.kind == Token::kLiteral) {
      third = fourth = 0;
      (second ? third : first ? second : first) = literal_entry(token.value, 1);
    } else if (token.kind == Token::kMatch) {
      third = range_entry(8, 0);
      fourth = range_entry(15, 0);
      lane.length_bits_[turn] = token.value - 3;
      lane.distance_bits_[turn] = token.distance - 1;
    } else if (!lane.stopped_) {
      lane.stopped_ = true;
      lane.turns_ = turn;
    }
  }
}

}  // namespace h5fast::deflate

#endif
