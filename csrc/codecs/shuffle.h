// Undoing the byte shuffle, for the shuffle and bitshuffle filters and for `scatter`.
//
// *Plane* j holds byte j of every element, and a shuffled chunk is its planes, one after another.
// Only the bytes of the elements asked for are written, and `out` must not overlap the planes.
#pragma once

#include "base/bytes.h"

namespace h5fast {

// Restores `count` elements of `size` bytes. `planes` points at byte 0 of the first of them, and
// byte j lies `j * stride` further on. So any run of a shuffled chunk can be restored by itself.
void unshuffle(const uint8_t* planes, size_t stride, size_t size, size_t count, uint8_t* out);

}  // namespace h5fast
