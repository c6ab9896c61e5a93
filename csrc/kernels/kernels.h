#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/signature.h"

namespace mixcomm {

inline constexpr size_t kCacheLine = 64;
// Below this, preparing a vector loop costs more than it gains over memcpy.
inline constexpr size_t kShortCopy = 1024;

struct Copy {
  std::byte* to;
  const std::byte* from;
  bool past_cache;  // needs `to` to be a multiple of kStreamAlignment
};
inline constexpr size_t kStreamAlignment = 16;

// Combines `bytes` of each source, in order. A destination may be exactly one of the sources.
struct ReduceArgs {
  const std::byte* const* sources;
  int source_count;
  size_t bytes;
  std::byte* destination;
  std::byte* second_destination = nullptr;
  double divisor = source_count;  // of an average
};
using Reducer = void (*)(const ReduceArgs&);

// Converts `count` 16-bit floats to float32 and back. Neither needs aligned memory.
struct Conversions {
  void (*widen)(std::byte* to, const std::byte* from, size_t count, float factor);
  void (*narrow)(std::byte* to, const std::byte* from, size_t count, float divisor);
};

// The power of two by which `terms` values are multiplied so that their sum cannot overflow.
// That is exact for 16-bit floats in float32, which has at least 16 more bits at the small end.
float headroom_factor(int terms);

// One instruction set's loops. All sets give the same bits.
struct Kernels {
  const char* name;
  // Null where the reduction has no meaning for the type.
  Reducer (*find_reducer)(Scalar, Reduction);
  void (*copy)(std::byte* to, const std::byte* from, size_t bytes);
  // Makes two or three copies, of whole cache lines, a line of each in turn.
  void (*copy_together)(const Copy* copies, size_t count, size_t bytes);
  // The destination is not read first, and does not stay in the cache.
  void (*copy_past_cache)(std::byte* to, const std::byte* from, size_t bytes);
  Conversions float16, bfloat16;
  // Of 16-bit floats of either type, as bits without the sign. An inf or a NaN is the largest.
  uint16_t (*largest_magnitude)(const std::byte* from, size_t count);
};

extern const Kernels kPortableKernels;
extern const Kernels kAvx2Kernels;
Reducer find_avx512_reducer(Scalar scalar, Reduction reduction);

// Those that this CPU runs, with the best last.
std::span<const Kernels* const> available_kernels();
// The best, unless a test or a benchmark has chosen another.
const Kernels& kernels();
void use_kernels(const Kernels& kernels);

inline void copy_bytes(std::byte* to, const std::byte* from, size_t bytes,
                       bool past_cache = false) {
  if (bytes == 0 || to == from) return;
  (past_cache ? kernels().copy_past_cache : kernels().copy)(to, from, bytes);
}

}  // namespace mixcomm
