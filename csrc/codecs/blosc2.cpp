// Filter 32026: a Blosc2 frame. A plain frame holds one Blosc chunk. A frame with a `b2nd`
// metalayer holds an array cut into padded tiles, which are put back in order here.
#include <algorithm>

#include "base/errors.h"
#include "base/per_thread.h"
#include "codecs/blosc.h"
#include "codecs/blosc_frame.h"
#include "codecs/codec.h"

namespace h5fast {
namespace {

// The geometry of a b2nd metalayer, in elements. Its own chunks are called boxes here.
struct Tiling {
  int8_t rank = 0;
  int64_t shape[16];
  int32_t box[16];
  int32_t tile[16];
};

// The metalayer is the msgpack list [version, rank, shape, box shape, tile shape, ...], whose
// numbers have fixed widths.
Tiling parse_tiling(Bytes layer) {
  Tiling tiling;
  if (layer.size() < 3 || layer[2] > 15 || layer.size() < 6 + 19 * size_t{layer[2]}) {
    corrupt("the b2nd metalayer is damaged");
  }
  tiling.rank = static_cast<int8_t>(layer[2]);
  const uint8_t* at = layer.data() + 3;
  const auto read_list = [&](auto* values) {
    ++at;
    for (int k = 0; k < tiling.rank; ++k, at += 1 + sizeof *values) {
      const uint64_t value = load_big_endian(at + 1, sizeof *values);
      if (value == 0 || value > INT32_MAX) corrupt("the b2nd metalayer is damaged");
      values[k] = static_cast<int32_t>(value);
    }
  };
  read_list(tiling.shape);
  read_list(tiling.box);
  read_list(tiling.tile);
  // Newer layers end with the name of a type: its format, a tag, its length and its text.
  const size_t left = layer.data() + layer.size() - at;
  if (layer[0] == 0x97 && (left < 6 || at[1] != 0xdb || load_big_endian(at + 2, 4) > left - 6)) {
    corrupt("the b2nd metalayer is damaged");
  }
  return tiling;
}

void decode_chunk(Bytes chunk, MutableBytes out) {
  if (chunk.empty()) {
    std::fill(out.begin(), out.end(), 0);
  } else {
    decode_blosc_chunk(chunk, out);
  }
}

// Steps through all the indices below `limits`, in C order.
bool advance(int64_t* index, const int64_t* limits, int rank) {
  for (int k = rank - 1; k >= 0; --k) {
    if (++index[k] < limits[k]) return true;
    index[k] = 0;
  }
  return false;
}

Bytes decode_tiles(const BloscFrame& frame, const Tiling& tiling, MutableBytes out) {
  const int rank = tiling.rank, last = rank - 1;
  const int64_t item = frame.item_size();
  int64_t boxes[16], tiles[16], out_stride[16], tile_stride[16];
  int64_t total = item, tile_bytes = item, box_bytes = item;
  for (int k = last; k >= 0; --k) {
    boxes[k] = ceil_div(tiling.shape[k], tiling.box[k]);
    tiles[k] = ceil_div(tiling.box[k], tiling.tile[k]);
    out_stride[k] = total;
    tile_stride[k] = tile_bytes;
    total *= tiling.shape[k];
    tile_bytes *= tiling.tile[k];
    box_bytes *= tiles[k] * tiling.tile[k];  // below 2^31 times 2^32
    if (total > std::min<int64_t>(out.size(), INT32_MAX) || box_bytes > INT32_MAX) {
      corrupt("the b2nd array holds too much");
    }
  }
  // Padding can at most double each axis.
  if (box_bytes > (total << rank) + kMiB) corrupt("the b2nd tiles do not fit the array");

  static PerThread<Buffer> buffers;
  Buffer& scratch = buffers.get();
  int64_t box[16] = {}, number = 0;
  do {
    const Bytes chunk = frame.chunk(number++);
    if (frame.size_of(chunk) != static_cast<size_t>(box_bytes)) {
      corrupt("the b2nd tiles do not fit their chunk");
    }
    const MutableBytes decoded = scratch.get(box_bytes);
    decode_chunk(chunk, decoded);
    const uint8_t* from = decoded.data();
    int64_t tile[16] = {};
    do {
      int64_t extent[16], to = 0;
      bool inside = true;
      for (int k = 0; k < rank; ++k) {
        const int64_t in_box = tile[k] * tiling.tile[k], first = box[k] * tiling.box[k] + in_box;
        extent[k] =
            std::min({int64_t{tiling.tile[k]}, tiling.box[k] - in_box, tiling.shape[k] - first});
        inside &= extent[k] > 0;
        to += first * out_stride[k];
      }
      for (int64_t line[16] = {}; inside; inside = advance(line, extent, last)) {
        int64_t source = 0, target = to;
        for (int k = 0; k < last; ++k) {
          source += line[k] * tile_stride[k];
          target += line[k] * out_stride[k];
        }
        std::memcpy(&out[target], from + source, extent[last] * item);
      }
      from += tile_bytes;
    } while (advance(tile, tiles, rank));
  } while (advance(box, boxes, rank));
  scratch.trim();
  return out.first(total);
}

// A frame of one value is tiny whatever it holds, so its length sets no limit.
size_t most_in_frame(Parameters, Bytes in) { return BloscFrame(in).decoded_size(); }

Bytes decode_blosc2(Parameters, Bytes in, MutableBytes out) {
  const BloscFrame frame(in);
  out = out.first(std::min(out.size(), frame.decoded_size()));
  if (const Bytes layer = frame.tiling_layer(); !layer.empty()) {
    const Tiling tiling = parse_tiling(layer);
    if (tiling.rank > 0) return decode_tiles(frame, tiling, out);
  }
  const Bytes chunk = frame.chunk(0);
  const size_t size = frame.size_of(chunk);
  if (size > out.size()) corrupt("the Blosc2 frame holds too much");
  decode_chunk(chunk, out.first(size));
  return out.first(size);
}

}  // namespace

const Codec kBlosc2{32026, "blosc2", most_in_frame, decode_blosc2};

}  // namespace h5fast
