// Where the mappings of a virtual dataset lie, found without decoding any of them in full.
//
// HDF5 stores all mappings in one block of its global heap. Each is a source's file and name, a
// selection in that source (the *origin*) and one in the virtual dataset (the *target*). Asking
// HDF5 for them copies them all, which costs more than a small read. This only finds where each
// part starts, and a box around the target. Python has HDF5 decode the few that a read then needs.
#pragma once

#include <vector>

#include "base/bytes.h"

namespace h5fast {

// The columns of a mapping's row. All but the box are places in the block; the file's is -1 where
// the source is in the virtual dataset's own file. The box has a first and a last position for each
// axis, and is larger than the target wherever that has no plain bounds.
enum MappingColumn { kFile, kName, kOrigin, kTarget, kEnd, kBox };

// `length_size` is the file's size of lengths. An unknown format is std::invalid_argument.
std::vector<int64_t> list_mappings(Bytes block, int length_size, std::span<const int64_t> shape);

}  // namespace h5fast
