#include "codecs/deflate/stream.h"

#include <functional>

#include "base/counters.h"
#include "base/per_thread.h"
#include "codecs/deflate/wide.h"
#include "codecs/repeats.h"

namespace h5fast::deflate {

#ifdef H5FAST_AVX2
namespace {

constexpr size_t kLongestMatch = 258;
// Smaller streams are mostly tables, and those that shrank more are mostly long matches.
constexpr size_t kLeastStoredBytes = 1 * kKiB, kMostRatio = 4;
// A block's tables and its last round cost as much as decoding about this many bits.
constexpr size_t kLeastBitsABlock = 8 * kKiB;
// Past a longer gap between two lanes, a new round is faster than going token by token.
constexpr size_t kMostGapBits = 512;
constexpr double kTokensInZlibsBlocks = 16384;

class Stream {
 public:
  H5FAST_AVX2 std::optional<StreamSizes> decode(Bytes in, MutableBytes out, Effort effort) {
    enum { kStored, kFixed, kDynamic };
    in_ = in;
    at_ = 0;
    begin_ = out_ = out.data();
    end_ = begin_ + out.size();
    round_.reset();
    tokens_a_block_ = kTokensInZlibsBlocks;
    for (size_t coded = 0;;) {
      const uint64_t header = bits_at(in_, at_);
      const unsigned type = header / 2 % 4;
      at_ += 3;
      if (type == kStored) {
        // Shuffled noise starts so. Its other byte planes are mostly runs, on which lanes gain
        // little.
        if (effort == Effort::kWhereFaster && out_ == begin_) return {};
        if (!copy_stored()) return {};
      } else {
        if (type == kFixed) codes_.use_fixed();
        if (type != kFixed && (type != kDynamic || !codes_.read(in_, at_))) return {};
        if (effort == Effort::kWhereFaster && !stays_faster(coded++)) return {};
        if (!decode_tokens()) return {};
      }
      if (header % 2) return StreamSizes{(at_ + 7) / 8, static_cast<size_t>(out_ - begin_)};
    }
  }

 private:
  enum Outcome { kGoesOn, kEnded, kFailed };

  bool stays_faster(size_t blocks_before) const {
    if (at_ < kLeastBitsABlock && codes_.are_regular()) return false;
    return blocks_before <= 4 + at_ / kLeastBitsABlock;
  }

  bool copy_stored() {
    const size_t from = (at_ + 7) / 8 + 4;
    const uint32_t sizes = bits_at(in_, 8 * (from - 4));
    const size_t size = sizes & 0xffff;
    if ((size ^ sizes >> 16) != 0xffff || from + size > in_.size() || size > room_after(out_)) {
      return false;
    }
    out_ = std::copy_n(in_.data() + from, size, out_);
    at_ = 8 * (from + size);
    return true;
  }

  H5FAST_AVX2 bool decode_tokens() {
    // A wide round is best a little longer than its block, which is likely to have as many tokens
    // as the last one.
    const double token_bits = tuned_wide() && codes_.are_whole() ? codes_.bits_a_token() : 0;
    const size_t start = at_, wide_bits = std::min<size_t>(1.04 * token_bits * tokens_a_block_,
                                                           WideRound::kMostBits);
    Outcome outcome = kGoesOn;
    for (size_t next_wide = start; outcome == kGoesOn;) {
      const size_t left = 8 * in_.size() - std::min(at_, 8 * in_.size());
      if (at_ >= next_wide && std::min(wide_bits, left) >= WideRound::kLeastBits) {
        outcome = follow_wide_lanes(std::min(wide_bits, left));
        next_wide = at_ + WideRound::kLeastBits;  // if the block goes on, it may be by little
      } else {
        outcome = left >= Round::kLeastBits ? follow_lanes() : one_by_one(SIZE_MAX);
      }
    }
    if (token_bits) tokens_a_block_ = std::min((at_ - start) / token_bits, kTokensInZlibsBlocks);
    return outcome == kEnded;
  }

  H5FAST_AVX2 Outcome follow_wide_lanes(size_t bits) {
    count(counters.wide_rounds, 1);
    static PerThread<WideRound> rounds;  // large, so made only where it is used
    WideRound& wide = rounds.get();
    wide.parse(codes_, in_, at_, bits, out_ - begin_);
    const size_t turns = wide.turns();
    for (size_t lane = 0; lane < WideRound::kLanes; ++lane) {
      size_t turn = 0;
      for (; turn < turns; ++turn) {
        const size_t start = wide.start(lane, turn);
        if (const Outcome outcome = at_ < start ? one_by_one(start) : kGoesOn) return outcome;
        if (at_ == start) break;
      }
      if (turn == turns) continue;
      if (!write_steps(turn, turns, [&wide, lane](size_t i) { return wide.step(lane, i); }))
        return kFailed;
      at_ = wide.start(lane, turns);
    }
    return one_by_one(at_ + 1);  // which may end the block
  }

  H5FAST_AVX2 Outcome follow_lanes() {
    round_.parse(codes_, in_, at_);
    const size_t origin = round_.origin();
    for (const Lane& lane : round_.lanes()) {
      const auto starts = lane.starts();
      if (origin + starts[0] > at_ + kMostGapBits) break;
      // Go on alone, until a token starts where one of the lane's turns does.
      auto next = std::ranges::lower_bound(starts, at_ - origin);
      for (; next != starts.end(); ++next) {
        if (const Outcome outcome = one_by_one(origin + *next)) return outcome;
        if (origin + *next == at_) break;
      }
      if (next == starts.end()) continue;
      lane.spell_out(next - starts.begin(), std::min<size_t>(out_ - begin_, kIdleDistance), steps_);
      if (!write_steps(0, starts.end() - next - 1, std::cref(steps_))) return kFailed;
      at_ = origin + starts.back();
      // At most two literals lie before what stopped it.
      if (lane.stopped()) return one_by_one(at_ + 2 * kTableBits + 1);
    }
    return kGoesOn;
  }

  // Takes the tokens that start before bit `until`.
  H5FAST_AVX2 Outcome one_by_one(size_t until) {
    size_t at = at_;
    uint8_t* out = out_;
    Outcome outcome = kGoesOn;
    while (at < until && outcome == kGoesOn) {
      const Token token = codes_.token(bits_at(in_, at));
      if ((at += token.bits) > 8 * in_.size()) return kFailed;
      if (token.kind == Token::kLiteral) {
        if (out == end_) return kFailed;
        *out++ = token.value;
      } else if (token.kind == Token::kMatch) {
        if (!copy_match(out, token.distance, token.value)) return kFailed;
        out += token.value;
      } else {
        outcome = token.kind == Token::kEnd ? kEnded : kFailed;
      }
    }
    at_ = at;
    out_ = out;
    return outcome;
  }

  [[gnu::noinline]] H5FAST_AVX2 bool write_steps(size_t i, size_t end, const auto step_of) {
    // As numbers, since these may point outside the output.
    const auto number = [](const uint8_t* place) {
      return static_cast<int64_t>(reinterpret_cast<uintptr_t>(place));
    };
    const int64_t begin = number(begin_), roomy_until = number(end_) - (4 + kLongestMatch + 32);
    uint8_t* out = out_;
    for (; i < end && number(out) <= roomy_until; ++i) {
      const auto [literals, literal_count, repeat, length, distance] = step_of(i);
      std::memcpy(out, literals, 4);
      out += literal_count;
      if (number(out) - distance < begin) [[unlikely]]
        return false;
      const __m128i head = start_match(out, distance, kRepeats[repeat]);
      if (length > 16) [[unlikely]]
        finish_match(out, distance, length, head);
      out += length;
    }
    for (out_ = out; i < end; ++i) {
      const auto [literals, literal_count, repeat, length, distance] = step_of(i);
      if (literal_count > room_after(out_)) return false;
      out_ = std::copy_n(static_cast<const uint8_t*>(literals), literal_count, out_);
      if (length && !copy_match(out_, distance, length)) return false;
      out_ += length;
    }
    return true;
  }

  H5FAST_AVX2 bool copy_match(uint8_t* out, size_t distance, size_t length) const {
    if (distance > static_cast<size_t>(out - begin_) || length > room_after(out)) return false;
    if (length + 32 > room_after(out)) {
      for (size_t i = 0; i < length; ++i) out[i] = *(out + i - distance);
    } else if (const __m128i head = start_match(out, distance, repeat_for(distance)); length > 16) {
      finish_match(out, distance, length, head);
    }
    return true;
  }

  size_t room_after(const uint8_t* out) const { return end_ - out; }

  Codes codes_;
  Round round_;
  double tokens_a_block_;
  Steps steps_;
  Bytes in_;
  size_t at_;  // in bits
  uint8_t *begin_, *out_, *end_;
};

}  // namespace

std::optional<StreamSizes> decode_in_lanes(Bytes in, MutableBytes out, Effort effort) {
  const bool suits = in.size() >= kLeastStoredBytes && out.size() / kMostRatio <= in.size();
  if (!tuned() || (effort == Effort::kWhereFaster && !suits)) return {};
  static PerThread<Stream> streams;
  return streams.get().decode(in, out, effort);
}

#else

std::optional<StreamSizes> decode_in_lanes(Bytes, MutableBytes, Effort) { return {}; }

#endif

}  // namespace h5fast::deflate
