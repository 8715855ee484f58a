// Mixing numbers and text into 64 bits, each of which depends on all that went in.
//
// The same input gives the same hash in every process. It is no defence against an adversary.
#pragma once

#include <cstdint>

namespace h5fast {

// For each `hash`, no two words give the same result.
constexpr uint64_t mix(uint64_t hash, uint64_t word) {
  hash = (hash ^ word) + 0x9e3779b97f4a7c15;
  hash = (hash ^ hash >> 30) * 0xbf58476d1ce4e5b9;
  hash = (hash ^ hash >> 27) * 0x94d049bb133111eb;
  return hash ^ hash >> 31;
}

constexpr uint64_t hash_of(auto... words) {
  uint64_t hash = 0;
  ((hash = mix(hash, static_cast<uint64_t>(words))), ...);
  return hash;
}

constexpr uint64_t hash_of_range(const auto& words) {
  uint64_t hash = 0;
  for (const auto word : words) hash = mix(hash, static_cast<uint64_t>(word));
  return hash;
}

}  // namespace h5fast
