#include "codecs/deflate/encoder.h"

#include <libdeflate.h>

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace h5fast::deflate {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kBlockBytes = 65535;  // the most that a stored block holds
constexpr size_t kWindow = 32768, kShortest = 4, kLongest = 258;
constexpr size_t kMissesAStep = 64;
constexpr uint32_t kEndOfBlock = 256;

template <class Word>
Word load(const uint8_t* at) {
  Word word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

// A symbol, and the bits that follow it.
struct Spelled {
  uint32_t symbol : 9, extra_bits : 7 = 0, extra : 16 = 0;
};

// Lengths and distances are written like floats, with so many bits of precision in the symbol.
constexpr Spelled spell(uint32_t value, uint32_t precision, uint32_t first) {
  const uint32_t bits = std::bit_width(value | 1u << (precision - 1)) - precision;
  return {first + (bits << (precision - 1)) + (value >> bits), bits, value & ((1u << bits) - 1)};
}

constexpr auto kSpelledLengths = [] {
  std::array<Spelled, kLongest + 1> all{};
  for (uint32_t length = 3; length < kLongest; ++length) all[length] = spell(length - 3, 3, 257);
  all[kLongest] = {285};
  return all;
}();

struct Match {
  uint16_t literals;  // that come before it
  uint16_t length;
  Spelled distance;
};

// It stores whole words, so it needs 8 bytes to spare.
struct BitWriter {
  uint8_t* at;
  uint64_t held = 0, count = 0;

  // At most 56 bits between two flushes.
  void add(uint64_t value, uint64_t bits) { held |= value << count, count += bits; }

  void flush() {
    std::memcpy(at, &held, 8);
    at += count / 8, held >>= count & 56, count %= 8;
  }

  void put(uint64_t value, uint64_t bits) { add(value, bits), flush(); }
  void align() { put(0, -count % 8); }
};

template <size_t kSymbols, int kMostBits>
struct HuffmanCode {
  std::array<uint32_t, kSymbols> counts{};
  std::array<uint8_t, kSymbols> lengths{};
  std::array<uint16_t, kSymbols> words;
  size_t bits = 0;  // of all that was counted, once the code is built

  void count(Spelled each) { ++counts[each.symbol], bits += each.extra_bits; }

  void add(BitWriter& out, Spelled each) const {
    const uint32_t length = lengths[each.symbol];
    out.add(words[each.symbol] | uint32_t{each.extra} << length, length + each.extra_bits);
  }

  // The lengths that a header must give.
  Bytes listed() const {
    size_t size = kSymbols;
    while (!lengths[size - 1]) --size;
    return {lengths.data(), size};
  }

  void build() {
    std::array<uint32_t, kSymbols> leaves;  // a count, above 9 bits of symbol
    size_t size = 0;
    for (uint32_t i = 0; i < kSymbols; ++i) {
      if (counts[i]) leaves[size++] = counts[i] << 9 | i;
    }
    // A complete code has at least two words.
    for (uint32_t i = 0; size < 2; ++i) {
      if (!counts[i]) leaves[size++] = i;
    }
    std::sort(leaves.begin(), leaves.begin() + size);
    // Making the rarest symbols seem commoner flattens a tree that is too deep.
    for (uint32_t least = 1; !fit({leaves.data(), size}, least);) least *= 2;

    std::array<uint32_t, kMostBits + 2> next{};
    for (size_t i = 0; i < size; ++i) next[lengths[leaves[i] & 511] + 1] += 2;
    for (int length = 1; length <= kMostBits; ++length) next[length] += 2 * next[length - 1];
    for (size_t i = 0; i < kSymbols; ++i) {
      if (!lengths[i]) continue;
      words[i] = reversed(next[lengths[i]]++) >> (16 - lengths[i]);
      bits += counts[i] * lengths[i];
    }
  }

 private:
  static uint32_t reversed(uint32_t x) {
    x = (x & 0x5555) << 1 | (x >> 1 & 0x5555);
    x = (x & 0x3333) << 2 | (x >> 2 & 0x3333);
    x = (x & 0x0f0f) << 4 | (x >> 4 & 0x0f0f);
    return (x & 0xff) << 8 | x >> 8;
  }

  // Inner nodes are made in order of weight, so the lightest is the next of them or the next leaf.
  bool fit(std::span<const uint32_t> leaves, uint32_t least) {
    const size_t size = leaves.size(), root = 2 * size - 2;
    std::array<uint32_t, 2 * kSymbols> weight, parent, depth;
    for (size_t i = 0; i < size; ++i) weight[i] = std::max(leaves[i] >> 9, least);
    for (size_t made = size, leaf = 0, inner = size; made <= root; ++made) {
      uint32_t sum = 0;
      for (int child = 0; child < 2; ++child) {
        const bool is_leaf = leaf < size && (inner == made || weight[leaf] <= weight[inner]);
        const size_t node = is_leaf ? leaf++ : inner++;
        sum += weight[node], parent[node] = made;
      }
      weight[made] = sum;
    }
    depth[root] = 0;
    for (size_t i = root; i-- > 0;) {
      if ((depth[i] = depth[parent[i]] + 1) > kMostBits) return false;
    }
    for (size_t i = 0; i < size; ++i) lengths[leaves[i] & 511] = depth[i];
    return true;
  }
};

// For each hash of four bytes, the low 16 bits of the last two places that had it: only hints.
struct Recent {
  std::array<uint32_t, 1 << 15> slots{};

  uint32_t& slot(const uint8_t* at) { return slots[load<uint32_t>(at) * 0x9e3779b1u >> 17]; }

  uint32_t remember(const uint8_t* in, size_t at) {
    uint32_t& places = slot(in + at);
    return std::exchange(places, places << 16 | static_cast<uint16_t>(at));
  }
};

// Given that the first `kShortest` bytes agree.
size_t match_length(const uint8_t* a, const uint8_t* b, size_t most) {
  size_t same = kShortest;
  for (; same + 8 <= most; same += 8) {
    const uint64_t unlike = load<uint64_t>(a + same) ^ load<uint64_t>(b + same);
    if (unlike) return same + std::countr_zero(unlike) / 8;
  }
  while (same < most && a[same] == b[same]) ++same;
  return same;
}

// The bytes from `start` to `end`, as a block with codes of its own.
class CodedBlock {
 public:
  CodedBlock(Bytes in, size_t start, size_t end, Recent& recent, Match* room)
      : bytes_(in.subspan(start, end - start)) {
    matches_ = {room, find_matches(in, start, end, recent, room)};
    symbols_.count({kEndOfBlock});
    symbols_.build(), distances_.build();
    shorten(symbols_.listed()), shorten(distances_.listed());
    header_.build();
    while (!header_.lengths[kOrder[listed_ - 1]]) --listed_;
  }

  size_t bits() const { return 14 + 3 * listed_ + header_.bits + symbols_.bits + distances_.bits; }

  [[gnu::noinline]] BitWriter write(const BitWriter& before) const {
    BitWriter out = before;  // a copy stays in registers
    out.put(symbols_.listed().size() - 257, 5);
    out.put(distances_.listed().size() - 1, 5);
    out.put(listed_ - 4, 4);
    for (size_t i = 0; i < listed_; ++i) out.put(header_.lengths[kOrder[i]], 3);
    for (size_t i = 0; i < run_count_; ++i) header_.add(out, runs_[i]), out.flush();
    const uint8_t* at = bytes_.data();
    const auto put_literals = [&](size_t count) {
      for (; count >= 3; count -= 3, out.flush()) {
        for (int i = 0; i < 3; ++i) symbols_.add(out, {*at++});
      }
      if (!count) return;
      symbols_.add(out, {*at++});
      if (count > 1) symbols_.add(out, {*at++});
      out.flush();
    };
    for (const Match match : matches_) {
      put_literals(match.literals);
      symbols_.add(out, kSpelledLengths[match.length]);
      distances_.add(out, match.distance), out.flush();
      at += match.length;
    }
    put_literals(bytes_.data() + bytes_.size() - at);
    symbols_.add(out, {kEndOfBlock}), out.flush();
    return {out.at, out.held, out.count};
  }

 private:
  static constexpr uint8_t kOrder[] = {16, 17, 18, 0, 8,  7, 9,  6, 10, 5,
                                       11, 4,  12, 3, 13, 2, 14, 1, 15};

  // Greedily, counting the symbols on the way. Returns the end of the matches.
  [[gnu::noinline]] Match* find_matches(Bytes all, size_t at, size_t end, Recent& recent,
                                        Match* out) {
    const uint8_t* const in = all.data();
    size_t covered = at, misses = 0;
    // An empty slot stands for place 0, which cannot match itself.
    if (!at && end) ++symbols_.counts[in[at++]];
    while (at + kShortest < end) {
      const uint32_t places = recent.remember(in, at), word = load<uint32_t>(in + at);
      __builtin_prefetch(&recent.slot(in + at + 1));
      // A place that has left the window stands for another, inside it.
      size_t distance = (at - places - 1) % kWindow + 1;
      const size_t older = (at - (places >> 16) - 1) % kWindow + 1;
      const size_t most = std::min(end - at, kLongest);
      size_t length;
      if (load<uint32_t>(in + at - distance) == word) {
        length = match_length(in + at, in + at - distance, most);
        // Only a match that also has the next byte can be longer.
        const uint8_t* last = in + at + length - 3;
        if (length < most && load<uint32_t>(last) == load<uint32_t>(last - older) &&
            load<uint32_t>(in + at - older) == word) {
          const size_t other = match_length(in + at, in + at - older, most);
          if (other > length) length = other, distance = older;
        }
      } else if (load<uint32_t>(in + at - older) == word) {
        length = match_length(in + at, in + at - older, most), distance = older;
      } else {
        ++symbols_.counts[in[at++]];
        if (++misses < kMissesAStep) continue;
        const size_t next = std::min(at + misses / kMissesAStep, end);
        for (; at < next; ++at) ++symbols_.counts[in[at]];
        continue;
      }
      size_t unhashed = at + 1;
      // A step may have passed over its start.
      while (length < kLongest && at > distance && in[at - 1] == in[at - 1 - distance] &&
             at > covered) {
        --symbols_.counts[in[--at]], ++length;
      }
      const Spelled spelled = spell(distance - 1, 2, 0);
      *out++ = {uint16_t(at - covered), uint16_t(length), spelled};
      symbols_.count(kSpelledLengths[length]), distances_.count(spelled);
      covered = at += length;
      misses = 0;
      if (at + kShortest > all.size()) break;
      __builtin_prefetch(&recent.slot(in + at));
      for (; unhashed < at; ++unhashed) recent.remember(in, unhashed);
    }
    for (; at < end; ++at) ++symbols_.counts[in[at]];
    return out;
  }

  // Adds a code's lengths to the header, where runs have symbols of their own.
  void shorten(Bytes lengths) {
    for (uint32_t at = 0, run; at < lengths.size(); at += run) {
      const uint8_t length = lengths[at];
      const size_t most = std::min<size_t>(lengths.size() - at, length ? 6 : 138);
      for (run = 1; run < most && lengths[at + run] == length;) ++run;
      Spelled& each = runs_[run_count_++];
      if (run >= 3 && !length) {
        each = run >= 11 ? Spelled{18, 7, run - 11} : Spelled{17, 3, run - 3};
      } else if (run >= 3 && at && lengths[at - 1] == length) {
        each = {16, 2, run - 3};
      } else {
        each = {length}, run = 1;
      }
      header_.count(each);
    }
  }

  const Bytes bytes_;
  std::span<const Match> matches_;
  HuffmanCode<286, 15> symbols_;
  HuffmanCode<30, 15> distances_;
  HuffmanCode<19, 7> header_;
  std::array<Spelled, 286 + 30> runs_;
  size_t run_count_ = 0, listed_ = std::size(kOrder);
};

}  // namespace

std::vector<uint8_t> encode_quickly(Bytes in) {
  // No block grows by more than 6 bytes.
  const size_t blocks = in.size() / kBlockBytes + 1;
  std::vector<uint8_t> stream(in.size() + 6 * blocks + 16);
  const auto recent = std::make_unique<Recent>();
  std::vector<Match> matches(kBlockBytes / kShortest);
  BitWriter out{stream.data()};
  out.put(0x0178, 16);  // deflate with the whole window, at the fastest level
  size_t at = 0;
  do {
    const size_t size = std::min(in.size() - at, kBlockBytes);
    const CodedBlock coded(in, at, at + size, *recent, matches.data());
    const bool is_coded = coded.bits() < 8 * size;
    out.put((at + size == in.size()) | is_coded << 2, 3);
    if (is_coded) {
      out = coded.write(out);
    } else {
      out.align();
      out.put(size | (size ^ 0xffff) << 16, 32);
      out.at = std::copy_n(in.data() + at, size, out.at);
    }
    at += size;
  } while (at < in.size());
  out.align();
  store_big_endian(out.at, 4, libdeflate_adler32(1, in.data(), in.size()));
  stream.resize(out.at + 4 - stream.data());
  return stream;
}

}  // namespace h5fast::deflate
