// GCC 12 warns of its own AVX-512 headers.
#pragma GCC diagnostic ignored "-Wuninitialized"

#include "codecs/deflate/wide.h"

#include <bit>
#include <tuple>

#ifdef H5FAST_AVX512

namespace h5fast::deflate {
namespace {

#define H5FAST_STAGE [[gnu::always_inline]] H5FAST_AVX512 inline

constexpr size_t kWords = 32, kGroups = WideRound::kLanes / kWords;
constexpr uint16_t kBitsInHand = 57;
// As kOverlapBits. With so many lanes, the slowest to fall into step is slower.
constexpr size_t kOverlap = 200;
// Going token by token through the rest of so many lanes' stretches costs as much as more turns.
constexpr int kLanesLeftBehind = 4;

using Mask = __mmask32;

H5FAST_STAGE __m512i load(const void* at) { return _mm512_loadu_si512(at); }
H5FAST_STAGE __m512i all(uint16_t value) { return _mm512_set1_epi16(value); }
H5FAST_STAGE __m512i add(__m512i a, __m512i b) { return _mm512_add_epi16(a, b); }
H5FAST_STAGE __m512i add_if(Mask which, __m512i a, __m512i b) {
  return _mm512_mask_add_epi16(a, which, a, b);
}
H5FAST_STAGE __m512i look_up(const uint16_t* table, __m512i index) {
  return _mm512_permutexvar_epi16(index, load(table));
}
// 1 or 0, which comes sooner than a mask.
H5FAST_STAGE __m512i exceeds(__m512i a, __m512i b) {
  __m512i excess = _mm512_subs_epu16(a, b);
  asm("" : "+v"(excess));  // or Clang makes it a mask after all
  return _mm512_min_epu16(excess, all(1));
}
H5FAST_STAGE __m512i reverse_each_byte(__m512i bytes) {
  return _mm512_gf2p8affine_epi64_epi8(bytes, _mm512_set1_epi64(0x8040201008040201), 0);
}

// The first `count` bits as a code, whose first bit is its highest.
H5FAST_STAGE __m512i code_in(__m512i bits, __m512i count) {
  return _mm512_shldv_epi16(_mm512_setzero_si512(), bits, count);
}

// The same as a number, whose first bit is its lowest.
H5FAST_STAGE __m512i number_in(__m512i bits, __m512i count) {
  return _mm512_andnot_si512(_mm512_sllv_epi16(all(0xffff), count),
                             reverse_each_byte(_mm512_shldi_epi16(bits, bits, 8)));
}

// One code, in tables for `look_up`. Symbols other than literals are ranked among themselves.
struct alignas(64) Ranking {
  // By length:
  uint16_t last_bits[kWords];  // the highest 16 bits that start with a code this short
  uint16_t first_other[kWords] = {}, to_literal_rank[kWords] = {}, to_other_rank[kWords] = {};
  // By rank:
  uint16_t least[kWords] = {}, extra_bits[kWords] = {};
  uint8_t literals[256] = {};
  // last_bits[shortest + 4 * j + i] is at [i][j].
  uint16_t last_bits_in_four[3][kWords] = {};
  uint16_t shortest = 0;

  Ranking(const Code& code, unsigned literal_symbols, auto meaning) {
    std::ranges::fill(last_bits, 0xffff);
    const uint16_t* symbol = code.symbols.data();
    for (unsigned length = 1, next = 0, literal = 0, other = 0; length < 16; ++length, next *= 2) {
      const uint16_t* const end = symbol + code.count[length];
      to_literal_rank[length] = literal - next;
      for (; symbol < end && *symbol < literal_symbols; ++next) literals[literal++] = *symbol++;
      first_other[length] = next;
      to_other_rank[length] = other - next;
      for (; symbol < end; ++next, ++other) {
        std::tie(least[other], extra_bits[other]) = meaning(*symbol++ - literal_symbols);
      }
      last_bits[length] = (next << (16 - length)) - 1;
      if (next && !shortest) shortest = length;
    }
    for (size_t i = 0; i < 3; ++i) {
      for (size_t j = 0; j < 4; ++j) last_bits_in_four[i][j] = last_bits[shortest + 4 * j + i];
    }
  }

  // Finds which four lengths it is among, and then which of those.
  H5FAST_STAGE __m512i length_of(__m512i bits) const {
    const auto* const last = last_bits + shortest;
    const __m512i four = add(add(exceeds(bits, all(last[3])), exceeds(bits, all(last[7]))),
                             exceeds(bits, all(last[11])));
    const __m512i first = add(_mm512_slli_epi16(four, 2), all(shortest));
    return add(add(first, exceeds(bits, look_up(last_bits_in_four[0], four))),
               add(exceeds(bits, look_up(last_bits_in_four[1], four)),
                   exceeds(bits, look_up(last_bits_in_four[2], four))));
  }

  // Of the ranks in all 64 bytes.
  H5FAST_STAGE __m512i literals_of(__m512i ranks) const {
    return _mm512_mask_blend_epi8(
        _mm512_movepi8_mask(ranks),
        _mm512_permutex2var_epi8(load(literals), ranks, load(literals + 64)),
        _mm512_permutex2var_epi8(load(literals + 128), ranks, load(literals + 192)));
  }
};

std::pair<unsigned, unsigned> length_meaning(unsigned symbol) {
  if (symbol-- == 0) return {0, kBitsInHand};  // the end of the block, which no turn can take
  if (symbol == 28) return {258, 0};
  if (symbol < 8) return {symbol + 3, 0};
  return {((4 + symbol % 4) << (symbol / 4 - 1)) + 3, symbol / 4 - 1};
}

std::pair<unsigned, unsigned> distance_meaning(unsigned symbol) {
  if (symbol < 4) return {symbol + 1, 0};
  return {((2 + symbol % 2) << (symbol / 2 - 1)) + 1, symbol / 2 - 1};
}

// Picks words 0 and 1 of sixteen lanes' eight bytes, each word with its first byte on top.
constexpr auto kFirstWords = [] {
  std::array<uint8_t, 64> places{};
  for (size_t i = 0; i < 64; ++i) places[i] = i % 32 / 2 * 8 + i / 32 * 2 + 1 - i % 2;
  return places;
}();

// One turn of 32 lanes, in stages. Those of two groups alternate, to fill each other's waits.
struct Turn {
  __m512i bits[4];  // the next bit is the top one of the first
  __m512i taken, literal_count, ranks[3], match_bits, length;
  Mask moves, are_literals;

  // Gathering is slower than this, and on some CPUs far slower.
  H5FAST_STAGE void fetch(const uint8_t* in, __m512i bytes, __m512i last_byte, uint64_t* fetched) {
    are_literals = moves = _mm512_cmple_epu16_mask(bytes, last_byte);
    alignas(64) uint16_t places[kWords];
    _mm512_store_si512(places, _mm512_min_epu16(bytes, last_byte));
    // The empty statements keep compilers from taking vectors apart word by word.
    asm("" : "+m"(places));
#pragma GCC unroll 32
    for (size_t k = 0; k < kWords; ++k) {
      std::memcpy(&fetched[k], in + places[k], 8);
      asm("" : "+m"(fetched[k]));
    }
  }

  H5FAST_STAGE void begin(const uint64_t* fetched, __m512i at) {
    for (int i = 0; i < 4; i += 2) {
      const __m512i places = _mm512_add_epi8(load(&kFirstWords), _mm512_set1_epi8(2 * i));
      const __m512i low = _mm512_permutex2var_epi8(load(fetched), places, load(fetched + 8));
      const __m512i high = _mm512_permutex2var_epi8(load(fetched + 16), places, load(fetched + 24));
      bits[i] = reverse_each_byte(_mm512_shuffle_i64x2(low, high, 0x44));
      bits[i + 1] = reverse_each_byte(_mm512_shuffle_i64x2(low, high, 0xee));
    }
    drop(at & all(7));
    taken = literal_count = _mm512_setzero_si512();
  }

  H5FAST_STAGE void drop(__m512i count) {
    for (int i = 0; i < 3; ++i) bits[i] = _mm512_shldv_epi16(bits[i], bits[i + 1], count);
    bits[3] = _mm512_sllv_epi16(bits[3], count);
  }

  // Lanes that meet no literal stay where they are, until the third time.
  H5FAST_STAGE void take_symbol(const Ranking& tokens, int i) {
    const __m512i size = tokens.length_of(bits[0]), code = code_in(bits[0], size);
    are_literals =
        _mm512_mask_cmplt_epu16_mask(are_literals, code, look_up(tokens.first_other, size));
    ranks[i] = add(code, look_up(tokens.to_literal_rank, size));
    taken = add_if(are_literals, taken, size);
    literal_count = add_if(are_literals, literal_count, all(1 << 8));
    if (i < 2) return drop(_mm512_maskz_mov_epi16(are_literals, size));
    const __m512i rank = add(code, look_up(tokens.to_other_rank, size));
    const __m512i extra = look_up(tokens.extra_bits, rank);
    drop(size);
    length = add(look_up(tokens.least, rank), number_in(bits[0], extra));
    drop(extra);
    match_bits = add(size, extra);
  }

  // Returns the bits that the turn took.
  H5FAST_STAGE __m512i end(const Ranking& tokens, const Ranking& distances, __m512i idle_distance,
                           void* steps, uint8_t* repeats) {
    const __m512i size = distances.length_of(bits[0]);
    const __m512i rank = add(code_in(bits[0], size), look_up(distances.to_other_rank, size));
    const __m512i extra = look_up(distances.extra_bits, rank);
    const __m512i with_match = add(add(add(taken, match_bits), size), extra);
    const Mask matches = _mm512_mask_cmple_epu16_mask(_kandn_mask32(are_literals, moves),
                                                      with_match, all(kBitsInHand));
    drop(size);
    const __m512i distance = _mm512_mask_add_epi16(
        idle_distance, matches, look_up(distances.least, rank), number_in(bits[0], extra));
    store32(repeats, _mm512_cvtepi16_epi8(_mm512_min_epu16(add(distance, all(0xffff)), all(15))));
    length = _mm512_maskz_mov_epi16(matches, length);
    const __m512i first_two =
        tokens.literals_of((ranks[0] & all(0xff)) | _mm512_slli_epi16(ranks[1], 8));
    const __m512i third = (tokens.literals_of(ranks[2]) & all(0xff)) | literal_count;
    const __m512i fronts[] = {_mm512_unpacklo_epi16(first_two, third),
                              _mm512_unpackhi_epi16(first_two, third)};
    const __m512i backs[] = {_mm512_unpacklo_epi16(length, distance),
                             _mm512_unpackhi_epi16(length, distance)};
    for (int i = 0; i < 2; ++i) {
      static_cast<__m512i*>(steps)[2 * i] = _mm512_unpacklo_epi32(fronts[i], backs[i]);
      static_cast<__m512i*>(steps)[2 * i + 1] = _mm512_unpackhi_epi32(fronts[i], backs[i]);
    }
    return _mm512_mask_mov_epi16(taken, matches, with_match);
  }
};

}  // namespace

void WideRound::parse(const Codes& codes, Bytes in, size_t at, size_t bits, size_t done) {
  // The CPU cannot foresee so many places at once.
  for (size_t i = at; i < at + bits; i += 8 * 64) __builtin_prefetch(&in[i / 8]);
  const Ranking tokens(codes.tokens(), 256, length_meaning);
  const Ranking distances(codes.distances(), 0, distance_meaning);
  origin_ = at / 8 * 8;
  spacing_ = bits / kLanes / 8 * 8;
  in = in.subspan(at / 8);
  uint16_t first_bytes[kLanes], idle_distances[kLanes];
  for (size_t k = 0; k < kLanes; ++k) {
    rows_[0].at[k] = at % 8;
    first_bytes[k] = k * spacing_ / 8;
    // No token takes more than 16 bits for each of its bytes.
    idle_distances[k] = std::min<size_t>(done + k * spacing_ / 16, kIdleDistance);
  }
  const __m512i last_byte = all(std::min<size_t>(in.size() - 8, 0xffff));
  const __m512i goal = all(spacing_ + kOverlap);
  __m512i now[kGroups];
  for (__m512i& each : now) each = all(at % 8);
  for (size_t turn = 0;;) {
    Turn turns[kGroups];
    alignas(64) uint64_t fetched[kGroups][kWords];
#pragma GCC unroll 4
    for (size_t g = 0; g < kGroups; ++g) {
      turns[g].fetch(in.data(), add(load(first_bytes + g * kWords), _mm512_srli_epi16(now[g], 3)),
                     last_byte, fetched[g]);
    }
#pragma GCC unroll 4
    for (size_t g = 0; g < kGroups; ++g) turns[g].begin(fetched[g], now[g]);
#pragma GCC unroll 12
    for (size_t i = 0; i < 3 * kGroups; ++i) turns[i % kGroups].take_symbol(tokens, i / kGroups);
    int behind = 0;
#pragma GCC unroll 4
    for (size_t g = 0; g < kGroups; ++g) {
      const __m512i taken =
          turns[g].end(tokens, distances, load(idle_distances + g * kWords),
                       rows_[turn].steps + g * kWords, rows_[turn].repeats + g * kWords);
      now[g] = add(now[g], taken);
      _mm512_store_si512(rows_[turn + 1].at + g * kWords, now[g]);
      const Mask moved = _mm512_test_epi16_mask(taken, taken);
      behind += std::popcount(_mm512_mask_cmplt_epu16_mask(moved, now[g], goal));
    }
    if (++turn == kMostTurns || behind <= kLanesLeftBehind) {
      turns_ = turn;
      return;
    }
  }
}

}  // namespace h5fast::deflate

#endif
