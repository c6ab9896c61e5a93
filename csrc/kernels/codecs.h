#pragma once

#include <cstddef>
#include <string_view>

#include "core/dtype.h"

namespace mixcomm {

// A payload is a row of blocks. Each stands for this many elements, and holds its own scale.
inline constexpr size_t kCodecBlock = 256;

// Blocks are dealt in turn to `parts` payloads, one for each rank. So a block goes to the same
// rank however the tensor is cut up on the way.
struct Deal {
  size_t parts;
  size_t stride;  // bytes from one payload to the next
};

// The accumulated rounding errors, padded with zeros to whole blocks. Both are null for a
// codec without error feedback.
struct Feedback {
  float* errors;
  float* backup;  // gets the errors as they were; aligned to a cache line
};

// Encodes `weight * x + errors`.
struct EncodeArgs {
  const std::byte* x;
  Scalar scalar;
  size_t count;
  float weight;
  Feedback feedback;
  std::byte* payloads;
  Deal deal;
};

// Encodes `(the sum of the payloads, in order) / divisor + errors`.
struct MergeArgs {
  const std::byte* payloads;
  Deal deal;
  size_t count;
  float divisor;
  Feedback feedback;
  std::byte* payload;
};

struct DecodeArgs {
  const std::byte* payloads;
  Deal deal;
  std::byte* x;
  Scalar scalar;
  size_t count;
};

// One codec on one instruction set. All sets give the same bits.
// A scalar is Float32, BFloat16 or Float16.
struct CodecKernels {
  size_t block_bytes;
  bool has_feedback;
  void (*encode)(const EncodeArgs&);
  void (*merge)(const MergeArgs&);
  // Returns whether all that it wrote is finite.
  bool (*decode)(const DecodeArgs&);
};

// Null for an unknown name.
const CodecKernels* find_portable_codec(std::string_view name);
const CodecKernels* find_avx2_codec(std::string_view name);
// On the instruction set of `kernels()`.
const CodecKernels* find_codec(std::string_view name);

}  // namespace mixcomm
