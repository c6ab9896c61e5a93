#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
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

// With `errors`, values are rounded with error feedback. Otherwise a `key` makes a codec that can
// do so round stochastically. Otherwise they are rounded to nearest.
struct Rounding {
  const float* errors;          // accumulated, and padded with zeros to whole blocks
  float* updated;               // gets the new errors; aligned to a cache line
  std::optional<uint32_t> key;  // block i draws from `key + i`
};

// Encodes `weight * x + errors`.
struct EncodeArgs {
  const std::byte* x;
  Scalar scalar;
  size_t count;
  float weight;
  Rounding rounding;
  std::byte* payloads;
  Deal deal;
};

// Encodes `(the sum of the payloads, in order) / divisor + errors`.
struct MergeArgs {
  const std::byte* payloads;
  Deal deal;
  size_t count;
  float divisor;
  Rounding rounding;
  std::byte* payload;
};

// `out = (weight * own + the payloads, in order) / divisor`, where `own` stands in for one of them.
struct SumArgs {
  const std::byte* payloads;
  Deal deal;
  size_t own_part;
  const std::byte* own;
  Scalar own_scalar;
  float weight;
  size_t count;
  float divisor;
  std::byte* out;
  Scalar out_scalar;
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
  void (*encode)(const EncodeArgs&);
  void (*merge)(const MergeArgs&);
  void (*sum)(const SumArgs&);
  // Returns whether all that it wrote is finite.
  bool (*decode)(const DecodeArgs&);
};

// Null for an unknown name.
const CodecKernels* find_portable_codec(std::string_view name);
const CodecKernels* find_avx2_codec(std::string_view name);
// On the instruction set of `kernels()`.
const CodecKernels* find_codec(std::string_view name);

}  // namespace mixcomm
