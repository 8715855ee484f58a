#include "codecs/pipeline.h"

#include <algorithm>
#include <array>

#include "base/errors.h"
#include "base/hash.h"
#include "base/per_thread.h"

namespace h5fast {
namespace {

PerThread<std::array<Buffer, 2>> stages;

}  // namespace

void wrong_size(const char* verb, size_t actual, size_t expected) {
  corrupt(std::string("it ") + verb + " " + std::to_string(actual) + " bytes, not " +
          std::to_string(expected));
}

Pipeline::Pipeline(std::vector<Filter> filters) : filters_(std::move(filters)) {
  require(filters_.size() <= kMostFilters, "too many filters");
  for (const Filter& filter : filters_) require(filter.codec, "a filter has no native codec");
  all_ = static_cast<uint32_t>((uint64_t{1} << filters_.size()) - 1);
}

uint64_t Pipeline::hash() const {
  uint64_t hash = 0;
  for (const auto& [codec, parameters] : filters_) {
    hash = hash_of(hash, codec->id, hash_of_range(parameters));
  }
  return hash;
}

size_t Pipeline::final_shuffle(uint32_t mask) const {
  if (filters_.empty() || mask & 1 || filters_[0].codec != &kShuffle) return 0;
  return parameter(filters_[0].parameters, 0);
}

bool Pipeline::scrambles_if_cut(uint32_t mask) const {
  bool scrambles = false;
  for (size_t i = 0; i < filters_.size(); ++i) {
    if (mask >> i & 1) continue;
    if (filters_[i].codec->if_cut == Codec::kFails) return false;
    scrambles |= filters_[i].codec->if_cut == Codec::kScrambles;
  }
  return scrambles;
}

void Pipeline::check_size(Bytes stored, uint32_t mask, size_t size) const {
  // Only a lone compressor that meets the stored bytes first can tell before anything is decoded.
  const Filter* compressor = nullptr;
  bool reordered = false;
  for (size_t i = filters_.size(); i-- > 0;) {
    if (mask >> i & 1) continue;
    const Codec& codec = *filters_[i].codec;
    if (codec.growth == Codec::kVaries) {
      if (compressor || reordered) return;
      compressor = &filters_[i];
    }
    reordered |= codec.growth == 0;
    if (!compressor && codec.growth > 0) {
      stored = stored.first(stored.size() - std::min<size_t>(stored.size(), codec.growth));
    }
  }
  const size_t most =
      compressor ? compressor->codec->most_decoded(compressor->parameters, stored) : stored.size();
  if (most < size) wrong_size("can hold at most", most, size);
}

Bytes Pipeline::decode(Bytes data, uint32_t mask, size_t size, MutableBytes target) const {
  // The most that undoing filter i may give: known up to the first compressor, and bounded after.
  size_t limit[kMostFilters];
  size_t exact_up_to = filters_.size(), expected = size;
  for (size_t i = 0; i < filters_.size(); ++i) {
    if (mask >> i & 1) continue;
    limit[i] = i <= exact_up_to ? expected : 8 * size + 64 * kKiB;
    const int growth = filters_[i].codec->growth;
    if (growth == Codec::kVaries) exact_up_to = std::min(exact_up_to, i);
    expected += std::max(growth, 0);
  }

  int spare = 0;
  for (size_t i = filters_.size(); i-- > 0;) {
    if (mask >> i & 1) continue;
    const auto& [codec, parameters] = filters_[i];
    MutableBytes out;
    if (codec->most_decoded) {
      const size_t most = codec->most_decoded(parameters, data);
      const bool is_last = (~mask & ((uint32_t{1} << i) - 1)) == 0;
      out = is_last && !target.empty() ? target
                                       : stages.get()[spare ^= 1].get(std::min(most, limit[i]));
    }
    data = codec->decode(parameters, data, out);
  }
  if (data.size() > size) wrong_size("decodes to", data.size(), size);
  if (target.empty()) return data;
  if (data.data() != target.data()) std::ranges::copy(data, target.begin());
  return target.first(data.size());
}

std::vector<uint8_t> Pipeline::encode(Bytes chunk) const {
  std::vector<uint8_t> encoded;
  for (const auto& [codec, parameters] : filters_) {
    require(codec->encode, "h5fast does not write this filter");
    chunk = encoded = codec->encode(parameters, chunk);
  }
  return {chunk.begin(), chunk.end()};  // without the room that a compressor set aside
}

void Pipeline::trim() {
  for (Buffer& stage : stages.get()) stage.trim();
}

}  // namespace h5fast
