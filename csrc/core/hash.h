#pragma once

#include <cstdint>

namespace mixcomm {

// Equal on every rank and in every build, which std::hash does not promise.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  hash = (hash ^ value) * 0x9e3779b97f4a7c15;
  return hash ^ (hash >> 32);
}

template <class Range>
constexpr uint64_t hash_of(const Range& values) {
  uint64_t hash = 1;
  for (auto value : values) hash = mix(hash, static_cast<uint64_t>(value));
  return hash;
}

}  // namespace mixcomm
