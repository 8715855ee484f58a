// What the two Blosc filters share: decoding one Blosc chunk, with C-Blosc2.
//
// A *Blosc chunk* is Blosc's own unit: a header, then blocks that are compressed one by one. An
// HDF5 chunk holds one of them, or a frame of them (`blosc_frame.h`). The library trusts a header
// further than a damaged file allows, so each is checked here first. It never gets to start a
// thread or a process.
#pragma once

#include "base/bytes.h"

namespace h5fast {

// Whether the codes of six filters and a compressor name one that only h5py's plugin can undo.
bool names_blosc_plugin(Bytes codes);

// The decoded size that a chunk's header states.
size_t blosc_chunk_size(Bytes chunk);

// Fills `out` exactly, or calls `corrupt`.
void decode_blosc_chunk(Bytes chunk, MutableBytes out);

}  // namespace h5fast
