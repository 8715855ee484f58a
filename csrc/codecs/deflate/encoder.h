// Our own deflate encoder, for level 1.
//
// Shuffled numbers are mostly planes of noise and planes of one value, on which libdeflate is slow.
// This encoder takes longer steps the longer it finds no match, so it hashes little of the noise.
//
// Every Huffman code is complete, so that any decoder accepts it. The same bytes always give the
// same stream.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace h5fast::deflate {

// A zlib stream.
std::vector<uint8_t> encode_quickly(Bytes in);

}  // namespace h5fast::deflate
