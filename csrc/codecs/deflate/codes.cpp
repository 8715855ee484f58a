#include "codecs/deflate/codes.h"

namespace h5fast::deflate {
namespace {

constexpr unsigned kEndOfBlock = 256, kTokenSymbols = 286, kDistanceSymbols = 30;
constexpr int kLongestCode = 15;

// What each symbol means: its entry, less the bits of its code.
constexpr auto kTokenMeanings = [] {
  std::array<TableEntry, 288> meanings{};
  meanings.fill(kUnusual);
  for (unsigned i = 0; i < 256; ++i) meanings[i] = literal_entry(i, 0);
  for (unsigned i = 0; i < 28; ++i) {
    meanings[257 + i] = i < 8 ? range_entry(0, i) : range_entry(i / 4 - 1, 4 + i % 4);
  }
  // The longest match has no extra bits and no prefix that fits: it is read as too long, and cut.
  meanings[285] = range_entry(5, 8) & ~kBitCount;
  return meanings;
}();

constexpr auto kDistanceMeanings = [] {
  std::array<TableEntry, 32> meanings{};
  meanings.fill(kUnusual);
  for (unsigned i = 0; i < kDistanceSymbols; ++i) {
    meanings[i] = i < 4 ? range_entry(0, i) : range_entry(i / 2 - 1, 2 + i % 2);
  }
  return meanings;
}();

// Codes are stored with their first bit lowest.
constexpr auto kReversed = [] {
  std::array<uint16_t, kTableSize> reversed{};
  for (size_t i = 1; i < kTableSize; ++i) {
    reversed[i] = reversed[i / 2] / 2 | i % 2 << (kTableBits - 1);
  }
  return reversed;
}();

// Returns how many strings of 15 bits start with no code; a negative number if codes collide.
int sort_symbols(Bytes lengths, Code& code) {
  // Neighbours often have one length, so two halves go side by side, each with its own counters.
  const size_t half = lengths.size() / 2;
  uint16_t low[16] = {}, high[16] = {};
  for (size_t i = 0; i < half; ++i) ++low[lengths[i]], ++high[lengths[half + i]];
  if (lengths.size() % 2) ++high[lengths.back()];
  int unused = 1 << kLongestCode;
  for (int step = 1, place = 0; step <= 16; ++step) {
    const int length = step % 16;  // symbols without a code come last
    code.count[length] = low[length] + high[length];
    high[length] = place + low[length];
    low[length] = place;
    place += code.count[length];
    if (length) unused -= code.count[length] << (kLongestCode - length);
  }
  for (size_t i = 0; i < half; ++i) {
    code.symbols[low[lengths[i]]++] = i;
    code.symbols[high[lengths[half + i]]++] = half + i;
  }
  if (lengths.size() % 2) code.symbols[high[lengths.back()]] = lengths.size() - 1;
  return unused;
}

// The table for codes of up to n + 1 bits is that for n bits twice over, and the new codes.
void fill_table(const Code& code, const TableEntry* meanings, int most_bits, int table_bits,
                TableEntry* table) {
  table[0] = kUnusual;
  const uint16_t* symbol = code.symbols.data();
  unsigned next = 0;  // with its first bit at the top of kTableBits
  for (int length = 1; length <= table_bits; ++length) {
    std::copy_n(table, 1 << (length - 1), table + (1 << (length - 1)));
    for (const uint16_t* end = symbol + code.count[length]; symbol < end; ++symbol) {
      const TableEntry entry = meanings[*symbol] + length;
      const bool usual = (entry & (kUnusual | kBitCount)) <= most_bits;
      table[kReversed[next]] = usual ? entry : kUnusual;
      next += 1 << (kTableBits - length);
    }
  }
}

struct Symbol {
  unsigned number, bits;  // no bits if there is no such code
};

Symbol read_symbol(const Code& code, uint64_t bits) {
  // `rank` is the place of the bits so far among those that are no shorter code.
  for (unsigned length = 1, rank = 0, passed = 0; length <= kLongestCode; ++length, bits >>= 1) {
    rank = 2 * rank + bits % 2;
    if (rank < code.count[length]) return {code.symbols[passed + rank], length};
    rank -= code.count[length];
    passed += code.count[length];
  }
  return {0, 0};
}

}  // namespace

bool Codes::build(Bytes token_lengths, Bytes distance_lengths) {
  if (sort_symbols(token_lengths, tokens_) != 0) return false;
  const int unused = sort_symbols(distance_lengths, distances_);
  // A block may have no distance code, or a lone one of one bit.
  const size_t used = distance_lengths.size() - distances_.count[0];
  if (unused != 0 && (used > 1 || used != distances_.count[1])) return false;
  // The fixed codes have symbols that mean nothing.
  are_whole_ = unused == 0 && token_lengths.size() <= kTokenSymbols;
  TableEntry distances[kTableSize];
  fill_table(tokens_, kTokenMeanings.data(), kMostLengthBits, kTableBits, firsts);
  fill_table(distances_, kDistanceMeanings.data(), kMostDistanceBits, kTableBits, distances);
  for (size_t i = 0; i < kTableSize; ++i) {
    seconds[2 * i] = firsts[i] & (kUnusual | kOfMatch) ? 0 : firsts[i];
    seconds[2 * i + 1] = distances[i];
  }
  return true;
}

void Codes::use_fixed() {
  uint8_t tokens[288], distances[32];
  for (size_t i = 0; i < 288; ++i) tokens[i] = i < 144 ? 8 : i < 256 ? 9 : i < 280 ? 7 : 8;
  std::ranges::fill(distances, 5);
  build(tokens, distances);
}

bool Codes::read(Bytes in, size_t& at) {
  const uint64_t sizes = bits_at(in, at);
  const size_t tokens = 257 + sizes % 32, distances = 1 + (sizes >> 5) % 32;
  const size_t listed = 4 + (sizes >> 10) % 16;
  if (tokens > kTokenSymbols || distances > kDistanceSymbols) return false;

  // The lengths of the codes are themselves coded.
  constexpr uint8_t kOrder[] = {16, 17, 18, 0, 8, 7, 9, 6, 10, 5, 11, 4, 12, 3, 13, 2, 14, 1, 15};
  const uint64_t triples = bits_at(in, at + 14);
  at += 14 + 3 * listed;
  uint8_t own_lengths[19] = {};
  for (size_t i = 0; i < listed; ++i) own_lengths[kOrder[i]] = (triples >> 3 * i) % 8;
  Code code;
  if (sort_symbols(own_lengths, code) != 0) return false;
  TableEntry table[128];
  fill_table(code, kTokenMeanings.data(), 7, 7, table);

  uint8_t lengths[kTokenSymbols + kDistanceSymbols];
  for (size_t done = 0; done < tokens + distances;) {
    uint64_t bits = bits_at(in, at);
    for (int i = 0; i < 4 && done < tokens + distances; ++i) {  // each takes at most 14 bits
      const TableEntry entry = table[bits % 128];
      const unsigned symbol = entry >> 8;
      bits >>= entry & kBitCount;
      at += entry & kBitCount;
      if (symbol < 16) {
        lengths[done++] = symbol;
        continue;
      }
      const unsigned extra = symbol == 18 ? 7 : symbol - 14;
      const size_t repeats = (symbol == 18 ? 11 : 3) + bits % (1 << extra);
      if ((symbol == 16 && done == 0) || repeats > tokens + distances - done) return false;
      std::fill_n(lengths + done, repeats, symbol == 16 ? lengths[done - 1] : 0);
      done += repeats;
      bits >>= extra;
      at += extra;
    }
  }
  return lengths[kEndOfBlock] && build({lengths, tokens}, {lengths + tokens, distances});
}

bool Codes::are_regular() const {
  uint16_t matches = 0, near = 0;
  for (size_t i = 0; i < kTableSize; ++i) {
    const TableEntry distance = seconds[2 * i + 1];
    matches += (firsts[i] & kOfMatch) != 0;
    near += (distance & kOfMatch) != 0 && distance >> 12 <= 2;  // at most 16 bytes back
  }
  const double match_share = static_cast<double>(matches) / kTableSize;
  const bool one_distance_leads = distances_.count[1] > 0;
  // One leads in a table of noisy records too, but its matches are few and far, and lanes gain.
  const double most_matches = near > kTableSize / 4 ? 0.1 : 0.15;
  return match_share * near / kTableSize > 0.25 ||
         (one_distance_leads && match_share > most_matches);
}

double Codes::bits_a_token() const {
  constexpr size_t kSample = 512;  // the entries for all codes of up to nine bits
  uint16_t bits = 0, distance_bits = 0, matches = 0;
  for (size_t i = 0; i < kSample; ++i) {
    bits += firsts[i] & kBitCount;
    distance_bits += seconds[2 * i + 1] & kBitCount;
    matches += (firsts[i] & kOfMatch) != 0;
  }
  return (bits + 1.0 * matches * distance_bits / kSample) / kSample;
}

Token Codes::unusual_token(uint64_t bits) const {
  const Symbol first = read_symbol(tokens_, bits);
  if (first.number < kEndOfBlock) return {Token::kLiteral, first.bits, first.number};
  if (first.number == kEndOfBlock) return {Token::kEnd, first.bits};
  const TableEntry length = kTokenMeanings[first.number] + first.bits;
  const Symbol second = read_symbol(distances_, bits >> (length & kBitCount));
  const TableEntry distance = kDistanceMeanings[second.number] + second.bits;
  if ((length | distance) & kUnusual || !second.bits) return {Token::kInvalid, 1};
  return match(length, distance, bits);
}

}  // namespace h5fast::deflate
