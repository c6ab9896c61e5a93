// The loops behind adam.h. Each goes through memory once. `Isa` must also have `sqrt`.
#pragma once

#include <algorithm>

#include "kernels/adam.h"
#include "kernels/vectors.h"

namespace mixcomm {
namespace {

// A loop's body reaches its arrays through one of these two places, so it also serves the tail.

struct WholeVector {
  size_t first;

  template <class Element = Float32>
  Floats load(const void* array) const {
    const std::byte* const from = static_cast<const std::byte*>(array) + first * Element::kSize;
    __builtin_prefetch(from + kPrefetchBytes);
    return Element::load(from, 0);
  }
  template <class Element = Float32>
  Floats store(void* array, Floats values) const {
    return Element::store(static_cast<std::byte*>(array) + first * Element::kSize, 0, values);
  }
  // For an array that the pass does not read. Past the cache, a store need not fetch its line.
  template <class Isa>
  void overwrite(float* array, Floats values) const {
    if (reinterpret_cast<uintptr_t>(array) % kVectorBytes) return write(array + first, 0, values);
    Isa::store_past_cache(array + first, values);
  }
};

struct PartialVector {
  size_t first, count;

  template <class Element = Float32>
  Floats load(const void* array) const {
    std::byte padded[kVectorBytes]{};
    std::memcpy(padded, static_cast<const std::byte*>(array) + first * Element::kSize,
                count * Element::kSize);
    return Element::load(padded, 0);
  }
  template <class Element = Float32>
  Floats store(void* array, Floats values) const {
    std::byte padded[kVectorBytes];
    const Floats kept = Element::store(padded, 0, values);
    std::memcpy(static_cast<std::byte*>(array) + first * Element::kSize, padded,
                count * Element::kSize);
    return kept;
  }
  template <class Isa>
  void overwrite(float* array, Floats values) const {
    store(array, values);
  }
};

template <class Body>
void for_vectors(size_t first, size_t end, const Body& body) {
  for (; first + kLanes <= end; first += kLanes) body(WholeVector{first});
  if (first < end) body(PartialVector{first, end - first});
}

inline Floats clamp(Floats values, float limit) {
  return kLesser(splat(limit), kGreater(splat(-limit), values));  // in this order, a NaN stays
}

// From the nearer end, as torch does it.
inline Floats lerp(Floats start, Floats end, float weight) {
  return weight < 0.5f ? start + (end - start) * weight : end + (end - start) * (weight - 1);
}

template <class Isa>
Floats divisor(Floats variance, const Moments& moments) {
  return moments.eps_inside_sqrt ? Isa::sqrt(variance + moments.eps)
                                 : Isa::sqrt(variance) + moments.eps;
}

// Calls `use(place, values)` along the gradient, and returns its sum of squares. Each block has
// eight partial sums, which any vector width can follow.
template <class Isa, class Use>
double read_gradient(const Gradient gradient, size_t count, const Use& use) {
  return with_element<Isa>(gradient.scalar, [&]<class Element>(Element) {
    double total = 0;
    for (size_t first = 0; first < count; first += kAdamBlock) {
      Floats sums{}, other_sums{};
      for_vectors(first, std::min(first + kAdamBlock, count), [&](auto place) {
        Floats values = place.template load<Element>(gradient.data);
        if (gradient.scale != 1) values /= gradient.scale;
        values *= gradient.factor;
        sums += values * values;
        if constexpr (kLanes == 4) std::swap(sums, other_sums);
        use(place, values);
      });
      total += fold_lanes(sums + other_sums, kPlus);
    }
    Isa::finish_stores();
    return total;
  });
}

// Steps against `update(place)`.
template <class Isa, class Update>
void apply(std::span<float> values, const Weights weights, const Update& update) {
  if (!weights.data) {
    return for_vectors(0, values.size(),
                       [&](auto place) { place.store(values.data(), update(place)); });
  }
  with_element<Isa>(weights.scalar, [&]<class Element>(Element) {
    constexpr bool kRounds = Element::kSize < sizeof(float);
    for_vectors(0, values.size(), [&](auto place) {
      Floats exact = place.template load<Element>(weights.data);
      if constexpr (kRounds) exact += place.load(weights.remainder);
      exact = exact * weights.decay - update(place) * weights.rate;
      const Floats kept = place.template store<Element>(weights.data, exact);
      if constexpr (kRounds) place.store(weights.remainder, exact - kept);
    });
  });
}

template <class Isa>
struct AdamLoops {
  [[gnu::flatten]] static double sum_squares(Gradient gradient, size_t count) {
    return read_gradient<Isa>(gradient, count, [](auto, Floats) {});
  }

  [[gnu::flatten]] static double copy_gradient(Gradient gradient, std::span<float> out) {
    return read_gradient<Isa>(gradient, out.size(), [=](auto place, Floats values) {
      place.template overwrite<Isa>(out.data(), values);
    });
  }

  [[gnu::flatten]] static double local_update(Gradient gradient, Moments moments, float beta1,
                                              float limit, std::span<float> out) {
    return read_gradient<Isa>(gradient, out.size(), [=](auto place, Floats values) {
      const Floats momentum = lerp(values, place.load(moments.momentum), beta1);
      const Floats update = momentum / divisor<Isa>(place.load(moments.variance), moments);
      place.template overwrite<Isa>(out.data(), clamp(update, limit));
    });
  }

  [[gnu::flatten]] static void exact_step(std::span<float> values, Moments moments, double alpha1,
                                          double alpha2, Weights weights) {
    const float first = alpha1, second = alpha2, beta2 = 1 - alpha2;
    apply<Isa>(values, weights, [=](auto place) {
      const Floats gradient = place.load(values.data());
      const Floats momentum = lerp(place.load(moments.momentum), gradient, first);
      const Floats variance = place.load(moments.variance) * beta2 + second * gradient * gradient;
      place.store(moments.momentum, momentum);
      place.store(moments.variance, variance);
      return momentum / divisor<Isa>(variance, moments);
    });
  }

  [[gnu::flatten]] static void frozen_step(std::span<float> values, Moments moments,
                                           Weights weights) {
    apply<Isa>(values, weights, [=](auto place) {
      const Floats variance = place.load(moments.variance);
      const Floats update = clamp(variance == 0 ? Floats{} : place.load(values.data()), 1);
      place.template overwrite<Isa>(moments.momentum, update * divisor<Isa>(variance, moments));
      return update;
    });
    Isa::finish_stores();
  }

  [[gnu::flatten]] static void descend(std::span<float> updates, Weights weights) {
    apply<Isa>(updates, weights, [=](auto place) { return place.load(updates.data()); });
  }

  [[gnu::flatten]] static void find_first_gradients(const float* gradients, const float* variance,
                                                    std::span<const int64_t> blocks,
                                                    uint8_t* found) {
    for (const size_t block : blocks) {
      Ints any{};
      for_vectors(block * kAdamBlock, (block + 1) * kAdamBlock, [&](auto place) {
        const Floats gradient = place.load(gradients);
        any |= (place.load(variance) == 0) & (gradient * gradient > 0);
      });
      *found++ = Isa::gather_bits(any) != 0;
    }
  }

  [[gnu::flatten]] static void mask_unused(float* updates, const float* variance,
                                           std::span<const int64_t> blocks) {
    for (const size_t block : blocks) {
      for_vectors(block * kAdamBlock, (block + 1) * kAdamBlock, [&](auto place) {
        place.store(updates, place.load(variance) == 0 ? Floats{} : place.load(updates));
      });
    }
  }

  static constexpr AdamKernels kKernels{sum_squares,          copy_gradient, local_update,
                                        exact_step,           frozen_step,   descend,
                                        find_first_gradients, mask_unused};
};

}  // namespace
}  // namespace mixcomm
