// The passes of the 1-bit optimizers' step. src/mixcomm/optim/_passes.py has the same arithmetic
// in torch operations.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "core/dtype.h"

namespace mixcomm {

// Ranks talk about unused weights in blocks of this many.
inline constexpr size_t kAdamBlock = 256;

// It stands for `data / scale * factor`, and `data` may be the pass's own output.
struct Gradient {
  const std::byte* data;
  Scalar scalar;
  float scale;
  float factor;
};

struct Moments {
  float* momentum;
  float* variance;
  float eps;
  bool eps_inside_sqrt;
};

// They become `data * decay - update * rate`. If `data` is null, a pass stores the update instead.
struct Weights {
  std::byte* data;
  Scalar scalar;
  float* remainder;  // what rounding has taken from 16-bit weights
  float rate;
  float decay;
};

// The passes on one instruction set. All sets give the same bits.
// A scalar is Float32, BFloat16 or Float16.
struct AdamKernels {
  // These three return the gradient's sum of squares.
  double (*sum_squares)(Gradient, size_t count);
  double (*copy_gradient)(Gradient, std::span<float> out);
  // Stores `clamp(lerp(gradient, momentum, beta1) / divisor, limit)`.
  double (*local_update)(Gradient, Moments, float beta1, float limit, std::span<float> out);

  // `values` is the mean gradient, which gets these weights in the two moments.
  void (*exact_step)(std::span<float> values, Moments, double alpha1, double alpha2, Weights);
  // `values` is the mean of the local updates.
  void (*frozen_step)(std::span<float> values, Moments, Weights);
  void (*descend)(std::span<float> updates, Weights);

  // For each of `blocks`, whether a weight with no variance has a gradient.
  void (*find_first_gradients)(const float* gradients, const float* variance,
                               std::span<const int64_t> blocks, uint8_t* found);
  // Zeroes the updates of the weights in `blocks` that have no variance.
  void (*mask_unused)(float* updates, const float* variance, std::span<const int64_t> blocks);
};

extern const AdamKernels kPortableAdamKernels, kAvx2AdamKernels;
// On the instruction set of `kernels()`.
const AdamKernels& adam_kernels();

}  // namespace mixcomm
