// Filter 32000. The stream is a row of tokens, each starting with a control byte c:
//
//   c < 32     c + 1 literal bytes follow.
//   otherwise  a match of (c >> 5) + 2 bytes, plus the next byte if c >> 5 is 7. It starts
//              ((c & 31) << 8) + (the last byte) + 1 bytes back, and may overlap its own output.
//
// In numeric data tokens are a few bytes long and their kind is a coin toss, so a plain loop spends
// its time on mispredicted branches. Each turn of the tuned loop has none that depends on that: it
// copies 32 bytes as if a literal came, and keeps none if it did not; then it loads 16 bytes of a
// match, and repeats them by one byte shuffle in case the match overlaps. Both bytes that could be
// the next control are loaded with the match's own, so a turn waits for one load. It runs while
// both buffers have room for such wide copies, and the plain loop does the rest.
#include <algorithm>

#include "base/errors.h"
#include "codecs/codec.h"
#include "codecs/repeats.h"

namespace h5fast {
namespace {

constexpr size_t kLongestMatch = 264;

struct Cursor {
  const uint8_t* in;
  const uint8_t* in_end;
  uint8_t* out_begin;
  uint8_t* out;
  uint8_t* out_end;
};

[[noreturn]] void bad_reference() { corrupt("an LZF match starts before the chunk does"); }

void decode_portable(Cursor& cursor) {
  auto [in, in_end, out_begin, out, out_end] = cursor;
  while (in < in_end) {
    const size_t control = *in++;
    const size_t operands = control < 32 ? control + 1 : control < 224 ? 1 : 2;
    if (operands > static_cast<size_t>(in_end - in)) corrupt("the LZF stream is cut short");
    const size_t length = control < 32 ? operands : (control >> 5) + 2 + (operands == 2 ? *in : 0);
    const size_t room = out_end - out;
    if (length > room) corrupt("the LZF stream holds too much");
    const uint8_t* from = in;
    in += operands;
    bool wide = room >= length + 8;
    if (control < 32) {
      wide &= in_end - in >= 8;
    } else {
      const size_t distance = ((control & 31) << 8) + in[-1] + 1;
      if (distance > static_cast<size_t>(out - out_begin)) bad_reference();
      from = out - distance;
      wide &= distance >= 8;
    }
    if (wide) {
      for (size_t i = 0; i < length; i += 8) std::memcpy(out + i, from + i, 8);
    } else if (control >= 32 && from + 1 == out) {
      std::memset(out, *from, length);
    } else {
      for (size_t i = 0; i < length; ++i) out[i] = from[i];
    }
    out += length;
  }
  cursor.out = out;
}

#ifdef H5FAST_AVX2

// A turn touches at most this much of each buffer, unless its match is long.
constexpr size_t kInputReach = 40;
constexpr size_t kOutputReach = 48;

// Takes the tokens that start before `in_limit`, as long as the output has room. The choices are in
// assembly because compilers make branches of them.
H5FAST_AVX2 void decode_turns(Cursor& cursor, const uint8_t* in_limit) {
  note_tuned_kernel();
  auto [in, in_end, out_begin, out, out_end] = cursor;
  const uint8_t* const out_limit = out_end - kOutputReach;
  for (ptrdiff_t control = in[0]; in < in_limit && out <= out_limit;) {
    store32(out, load32(in + 1));
    // if (control < 32) out += control + 1; else control = -2;
    asm("cmp $32, %0; cmovae %2, %0; cmovb %3, %1"
        : "+&r"(control), "+&r"(out)
        : "r"(ptrdiff_t{-2}), "r"(reinterpret_cast<uintptr_t>(out) + control + 1)
        : "cc");
    const size_t match = in[control + 2], after_long = in[control + 5];
    const ptrdiff_t after_short = in[control + 4];
    in += control + 2;
    if (match < 32) [[unlikely]] {
      control = match;
      continue;
    }
    control = after_short;
    size_t length = match >> 5;
    // in += 2; if (match >= 224) ++in, length += the byte after `match`, control = after_long;
    asm("cmp $224, %3; cmovae %5, %2; cmovae %4, %1; sbb $-3, %0"
        : "+&r"(in), "+&r"(length), "+&r"(control)
        : "r"(match), "r"(length + in[1]), "r"(after_long)
        : "cc");
    const size_t back = ((match & 31) << 8) + in[-1];  // the distance, less one
    if (back >= static_cast<size_t>(out - out_begin)) [[unlikely]]
      bad_reference();
    const __m128i head = start_match(out, back + 1, repeat_for(back + 1));
    if (length + 2 > 16) [[unlikely]] {
      if (length + 2 + 32 > static_cast<size_t>(out_end - out)) {
        in -= 3;
        break;
      }
      finish_match(out, back + 1, length + 2, head);
    }
    out += length + 2;
  }
  cursor.in = in;
  cursor.out = out;
}

void decode_tuned(Cursor& cursor) {
  if (static_cast<size_t>(cursor.out_end - cursor.out) < kOutputReach) return;
  if (static_cast<size_t>(cursor.in_end - cursor.in) > kInputReach) {
    decode_turns(cursor, cursor.in_end - kInputReach);
  }
  // For a small chunk the last bytes matter too. Zeros after them read as a literal, which ends
  // a turn.
  const size_t left = cursor.in_end - cursor.in;
  if (left > kInputReach) return;
  uint8_t padded[2 * kInputReach] = {};
  std::copy_n(cursor.in, left, padded);
  Cursor tail{padded, padded + left, cursor.out_begin, cursor.out, cursor.out_end};
  decode_turns(tail, tail.in_end);
  if (tail.in > tail.in_end) corrupt("the LZF stream is cut short");
  cursor.in += tail.in - padded;
  cursor.out = tail.out;
}

#endif

size_t most_decoded(Parameters, Bytes in) { return in.size() * (kLongestMatch / 3); }

Bytes decode(Parameters, Bytes in, MutableBytes out) {
  Cursor cursor{in.data(), in.data() + in.size(), out.data(), out.data(), out.data() + out.size()};
#ifdef H5FAST_AVX2
  if (tuned()) decode_tuned(cursor);
#endif
  decode_portable(cursor);
  return out.first(cursor.out - out.data());
}

}  // namespace

const Codec kLzf{32000, "lzf", most_decoded, decode, nullptr, Codec::kVaries, Codec::kShortens};

}  // namespace h5fast
