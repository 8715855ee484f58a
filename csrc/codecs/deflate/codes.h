// The Huffman codes of one deflate block (RFC 1951), as lookup tables.
//
// A block is a row of *tokens*: a literal byte, a match (a length, then a distance), or its end.
// One lookup of the next kTableBits bits gives an *entry*. There are no second-level tables: a
// longer code is *unusual*, and is read bit by bit. Any bits at all may be looked up, since lanes
// start at guessed places.
#pragma once

#include <algorithm>
#include <array>

#include "base/bytes.h"

namespace h5fast::deflate {

// At least 57 bits from bit `at` on. Eight bytes must be readable there.
inline uint64_t bits_at(const uint8_t* in, size_t at) {
  uint64_t word;
  std::memcpy(&word, in + at / 8, 8);
  return word >> at % 8;
}

// The same anywhere, with zeros past the end.
inline uint64_t bits_at(Bytes in, size_t at) {
  if (at / 8 + 8 <= in.size()) [[likely]]
    return bits_at(in.data(), at);
  uint8_t padded[8] = {};
  for (size_t i = at / 8; i < in.size(); ++i) padded[i - at / 8] = in[i];
  return bits_at(padded, at % 8);
}

// An entry's low byte has the number of bits that it takes, extra bits included, and two flags.
// Its high byte is a literal, or a *range*: a number of extra bits, above a four-bit prefix. The
// prefix followed by the extra bits is the length less 3, or the distance less 1.
using TableEntry = uint16_t;
constexpr TableEntry kBitCount = 63;
constexpr TableEntry kUnusual = 64;  // too long for the table, the block's end, or no code at all
constexpr TableEntry kOfMatch = 128;

constexpr int kTableBits = 11;
constexpr size_t kTableSize = size_t{1} << kTableBits;
// With two literals before them, a length and a distance fit in what `bits_at` gives.
constexpr int kMostLengthBits = 14, kMostDistanceBits = 21;

struct Token {
  enum Kind { kLiteral, kMatch, kEnd, kInvalid } kind;
  unsigned bits;
  unsigned value = 0;  // the literal, or the length
  unsigned distance = 0;
};

constexpr TableEntry literal_entry(unsigned value, unsigned bits) { return value << 8 | bits; }
constexpr TableEntry range_entry(unsigned extra, unsigned prefix) {
  return extra << 12 | prefix << 8 | kOfMatch | extra;
}

// Canonical form: the symbols in the order of their codes.
struct Code {
  std::array<uint16_t, 16> count;  // of each length
  std::array<uint16_t, 288> symbols;
};

struct Codes {
  // Both tables are indexed by the next bits. `seconds` has pairs: the literal, or 0 if the bits
  // are anything else; and the distance.
  TableEntry seconds[2 * kTableSize], firsts[kTableSize];

  void use_fixed();
  // Reads a block's own codes, from bit `at` on. False if they are invalid or incomplete.
  bool read(Bytes in, size_t& at);

  Token token(uint64_t bits) const {
    const TableEntry first = firsts[bits % kTableSize];
    if (!(first & (kUnusual | kOfMatch))) return {Token::kLiteral, first & 63u, first / 256u};
    const TableEntry second = seconds[(bits >> (first & kBitCount)) % kTableSize * 2 + 1];
    if ((first | second) & kUnusual) return unusual_token(bits);
    return match(first, second, bits);
  }

  Token unusual_token(uint64_t bits) const;

  // Whether their lengths imply the tokens of counters, time stamps or grids. Those are easy to
  // foresee, and wait for each other.
  bool are_regular() const;

  // Whether any bits at all start with a token, and with a distance.
  bool are_whole() const { return are_whole_; }

  // What a token takes on average, if each code is as frequent as its length implies.
  double bits_a_token() const;

  const Code& tokens() const { return tokens_; }
  const Code& distances() const { return distances_; }

 private:
  static unsigned value_of(TableEntry range, uint64_t bits) {
    const unsigned extra = range >> 12, taken = range & kBitCount;
    return (range >> 8 & 15) << extra | (bits & ((1u << taken) - 1)) << extra >> taken;
  }

  static Token match(TableEntry length, TableEntry distance, uint64_t bits) {
    return {Token::kMatch, (length + distance) & 63u, std::min(value_of(length, bits), 255u) + 3,
            value_of(distance, bits >> (length & kBitCount)) + 1};
  }

  bool build(Bytes token_lengths, Bytes distance_lengths);

  Code tokens_, distances_;
  bool are_whole_;
};

}  // namespace h5fast::deflate
