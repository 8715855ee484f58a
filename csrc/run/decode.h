// A task's second step: from a chunk's stored bytes to its values, with as few copies as it can.
//
//   to be cached       it is decoded into the cache's memory, and scattered from there.
//   wanted whole       if it lands in one stretch of the result, it is decoded straight into that.
//   shuffled last      only the wanted elements are unshuffled, on their way into the result.
//   otherwise          it is decoded into the pipeline's scratch memory, and scattered.
//
// A chunk may be *short*: some writers store no more than what lies inside the dataset. Nothing is
// delivered from beyond the bytes that a chunk has.
#pragma once

#include "run/deliver.h"

namespace h5fast {

class Decoder {
 public:
  explicit Decoder(const Plan& plan) : plan_(plan) {}

  ~Decoder() {
    count(counters.chunks_unshuffled_in_place, unshuffled_in_place_);
    count(counters.chunks_decoded_into_place, into_place_);
  }

  void check_size(const char* verb, const ChunkEntry& chunk, int64_t size) const {
    const int64_t full = layout_.chunk_bytes;
    if (size == full) return;
    const int64_t inside = plan_.part.bytes_inside(chunk.number), row = layout_.stride[0];
    // A writer stops after the last element or the last row. Any other size may be a cut.
    const bool looks_cut = size != inside && size != ceil_div(inside, row) * row &&
                           pipeline_.scrambles_if_cut(chunk.mask);
    if (size > full || size < inside || looks_cut) wrong_size(verb, size, full);
  }

  // Into `target`, which has room for a chunk, or else into the pipeline's scratch memory.
  const uint8_t* decode(const ChunkEntry& chunk, Bytes stored, uint8_t* target = nullptr) const {
    const Bytes bytes = pipeline_.decode(stored, chunk.mask, size_, {target, target ? size_ : 0});
    check_size("decodes to", chunk, std::ssize(bytes));
    return bytes.data();
  }

  void decode_and_deliver(const StoredChunk& chunk, Bytes stored) {
    int touches = 0;
    uint8_t* whole = nullptr;
    int64_t shuffle = pipeline_.final_shuffle(chunk.mask);
    plan_.for_each_touch(chunk.step, [&](const Touch& touch) {
      whole = touches++ ? nullptr : whole_destination(touch);
      if (shuffle && (whole || !suits_fused_unshuffle(touch, shuffle))) shuffle = 0;
    });
    if (whole) {
      decode(chunk, stored, whole);
      ++into_place_;
      if (!layout_.fixups.empty()) plan_.for_each_touch(chunk.step, fix_up);
      return;
    }
    // The planes of a short chunk lie closer together, so that one is decoded again, in full.
    if (const Bytes planes = shuffle ? pipeline_.decode(stored, chunk.mask | 1, size_) : Bytes();
        planes.size() == size_) {
      ++unshuffled_in_place_;
      return deliver(plan_, chunk.step,
                     [&](const Touch& touch) { scatter_shuffled(touch, planes.data(), shuffle); });
    }
    deliver_decoded(plan_, chunk.step, decode(chunk, stored));
  }

 private:
  const Plan& plan_;
  const Layout& layout_ = *plan_.part.layout;
  const Pipeline& pipeline_ = layout_.pipeline;
  const size_t size_ = layout_.chunk_bytes;
  int64_t unshuffled_in_place_ = 0, into_place_ = 0;
};

}  // namespace h5fast
