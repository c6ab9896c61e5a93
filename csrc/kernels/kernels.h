#pragma once

#include <cstddef>

#include "core/signature.h"

namespace mixcomm {

// Combines `bytes` of each source, in order. A destination may be exactly one of the sources.
struct ReduceArgs {
  const std::byte* const* sources;
  int source_count;
  size_t bytes;
  std::byte* destination;
  std::byte* second_destination = nullptr;
};
using Reducer = void (*)(const ReduceArgs&);

// One instruction set's loops. All sets give the same bits.
struct Kernels {
  const char* name;
  // Null where the reduction has no meaning for the type.
  Reducer (*find_reducer)(Scalar, Reduction);
  void (*copy)(std::byte* to, const std::byte* from, size_t bytes);
  // For a destination too large to stay in the cache, which is then not read first.
  void (*copy_past_cache)(std::byte* to, const std::byte* from, size_t bytes);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;

// The best set that this CPU runs.
const Kernels& kernels();

// Shared memory that only ever flows one way is best written past the cache from this size: each
// ordinary store would first take its line back from the reader. Measured on a broadcast, this is
// level between cores with one L3 cache, and three times as fast between cores without.
inline constexpr size_t kOneWayBytes = 16 << 10;

inline void copy_bytes(std::byte* to, const std::byte* from, size_t bytes,
                       bool past_cache = false) {
  if (bytes == 0 || to == from) return;
  (past_cache ? kernels().copy_past_cache : kernels().copy)(to, from, bytes);
}

// Lets the tests compare the sets.
void use_portable_kernels(bool portable);

}  // namespace mixcomm
