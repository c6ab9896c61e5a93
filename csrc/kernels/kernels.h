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
// Lets the tests compare the sets.
void use_portable_kernels(bool portable);

}  // namespace mixcomm
