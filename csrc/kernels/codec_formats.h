// What a block looks like on the wire, for each codec.
//
// A codec has kBytes, kFeedback, `encode(values, valid, block, keep)` and a `Reader` of a block.
// Values from `valid` on are zeros that `encode` may change. With kFeedback, `keep(v, error)` is
// given each vector less what the Reader will give. An inf or NaN among the values must come out of
// the Reader as one or the other. A codec may also have `encode_stochastically`.
#pragma once

#include "kernels/codecs.h"
#include "kernels/vectors.h"

namespace mixcomm {
namespace {

constexpr size_t kVectors = kCodecBlock / kLanes;
using Block = Floats[kVectors];

void fill_from(Block& values, size_t first, float value) {
  for (size_t i = first; i < kCodecBlock; ++i) write(values, i, value);
}

// Adds the block's second half to its first, again and again, which any vector width can follow.
template <size_t Stride = 1, class Term>
[[gnu::always_inline]] inline Floats sum_by_halves(const Term& term, size_t first = 0) {
  if constexpr (Stride == kVectors) {
    return term(first);
  } else {
    return sum_by_halves<2 * Stride>(term, first) + sum_by_halves<2 * Stride>(term, first + Stride);
  }
}

// The block's root mean square as a float, then a bit for each element, set if it is negative.
template <class Isa>
struct OneBit {
  static constexpr size_t kBytes = sizeof(float) + kCodecBlock / 8;
  static constexpr bool kFeedback = true;
  static constexpr size_t kPerWord = 32 / kLanes;

  static float root_mean_square(const Block& values, size_t valid) {
    const auto squares = [&](size_t v) { return values[v] * values[v]; };
    const float sum = fold_lanes(sum_by_halves(squares), kPlus);
    if (sum >= 0x1p-80f && sum < kInfinity) return __builtin_sqrtf(sum / valid);
    // The squares have left the range of a float, which the values need not have.
    const float shift = sum < 1 ? 0x1p80f : 0x1p-80f;
    const auto shifted = [&](size_t v) { return (values[v] * shift) * (values[v] * shift); };
    return __builtin_sqrtf(fold_lanes(sum_by_halves(shifted), kPlus) / valid) / shift;
  }

  static Floats with_signs(Bits scale, Bits signs) {
    return (Floats)(scale ^ (signs & 0x80000000));
  }

  static void encode(Block& values, size_t valid, std::byte* block, const auto& keep) {
    const float scale = root_mean_square(values, valid);
    write(block, 0, scale);
    for (size_t word = 0; word < kCodecBlock / 32; ++word) {
      uint32_t signs = 0;
#pragma GCC unroll 8
      for (size_t i = 0; i < kPerWord; ++i) {
        const size_t v = word * kPerWord + i;
        const Ints negative = values[v] < 0;
        signs |= Isa::gather_bits(negative) << (i * kLanes);
        keep(v, values[v] - with_signs((Bits)splat(scale), (Bits)negative));
      }
      write(block, 1 + word, signs);
    }
  }

  struct Reader {
    const std::byte* block;
    Bits scale = (Bits)splat(read<float>(block));

    Floats operator[](size_t v) const {
      const Bits signs = Isa::spread_bits(read<uint32_t>(block, 1 + v / kPerWord), v % kPerWord);
      return with_signs(scale, signs);
    }
  };
};

// What is added to a block's levels before they are rounded: uniform between -1/2 and 1/2.
// Only the first element's is drawn, and the others follow at steps of the golden ratio. Each is
// still uniform, which is all that an unbiased result needs.
class Dither {
 public:
  explicit Dither(uint32_t key) {
    for (int round = 0; round < 2; ++round) key = (key ^ key >> 16) * 0x45d9f3b;
    for (size_t lane = 0; lane < kLanes; ++lane) first_[lane] = lane * kGoldenRatio;
    first_ += key ^ key >> 16;
  }
  Floats operator[](size_t v) const {
    return __builtin_convertvector((Ints)(first_ + uint32_t(v * kLanes * kGoldenRatio)), Floats) *
           0x1p-32f;
  }

 private:
  static constexpr uint32_t kGoldenRatio = 0x9e3779b9;
  Bits first_{};
};

// Two floats, `base` and `step`, then a level for each element, which is `base + level * step`.
// With 4 bits, the block's first half is in the bytes' low halves, and its second in their high.
template <class Isa, int kBits>
struct Linear {
  static constexpr size_t kHeader = 2 * sizeof(float);
  static constexpr size_t kBytes = kHeader + kCodecBlock * kBits / 8;
  static constexpr bool kFeedback = true;
  static constexpr int kTop = (1 << kBits) - 1;
  static constexpr size_t kStored = kVectors * kBits / 8;  // vectors of bytes

  // A block's range, in equal steps.
  struct Grid {
    float low, step, per_step;
    bool has_zero, overflows;

    Grid(Block& values, size_t valid, int steps) {
      fill_from(values, valid, values[0][0]);
      Floats lows = values[0], highs = values[0];
      FiniteCheck finite;
      for (size_t v = 0; v < kVectors; v += 2) {
        lows = kLesser(lows, kLesser(values[v], values[v + 1]));
        highs = kGreater(highs, kGreater(values[v], values[v + 1]));
        finite.show(values[v]);
        finite.show(values[v + 1]);
      }
      low = fold_lanes(lows, kLesser);
      const float high = fold_lanes(highs, kGreater);
      has_zero = low <= 0 && high >= 0;
      step = (high - low) / steps;
      overflows = !finite.passed() || step == kInfinity;
      if (overflows || step < kSmallestNormal) step = 0;
      per_step = step == 0 ? 0 : 1 / step;
    }
  };

  template <class Level>
  static void store(std::byte* block, const Grid& grid, float base, const Level& level) {
    write(block, 0, grid.overflows ? kNan : base + 0.0f);
    write(block, 1, grid.step);
    const auto clamped = [&](size_t v) {
      return kLesser(kGreater(level(v), Ints{}), Ints{} + kTop);
    };
    for (size_t v = 0; v < kStored; v += 4) {
      Ints bytes[4];
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        bytes[i] = kBits == 8 ? level(v + i) : clamped(v + i) | clamped(v + i + kStored) << 4;
      }
      Isa::store_clamped_bytes(block + kHeader + v * kLanes, bytes);
    }
  }

  static void encode(Block& values, size_t valid, std::byte* block, const auto& keep) {
    const Grid grid(values, valid, kTop);
    // Where zero is in range, the grid is moved by up to half a step so that zero is on it.
    const float base = grid.has_zero ? round_small(grid.low * grid.per_step) * grid.step : grid.low;
    store(block, grid, base,
          [&](size_t v) { return Isa::nearest((values[v] - base) * grid.per_step); });
    const Reader sent{block};
#pragma GCC unroll 32
    for (size_t v = 0; v < kVectors; ++v) keep(v, values[v] - sent[v]);
  }

  // A value that was cut off would be biased, so the grid has a step to spare for that move.
  static void encode_stochastically(Block& values, size_t valid, std::byte* block, Dither dither) {
    const Grid grid(values, valid, kTop - 1);
    const bool from_zero = grid.has_zero && !grid.overflows;
    const float origin = from_zero ? 0 : grid.low;
    const int below = from_zero ? __builtin_ceilf(-grid.low * grid.per_step) : 0;
    store(block, grid, origin - below * grid.step, [&](size_t v) {
      return Isa::nearest((values[v] - origin) * grid.per_step + dither[v]) + below;
    });
  }

  struct Reader {
    const std::byte* block;
    float base = read<float>(block, 0), step = read<float>(block, 1);

    Floats operator[](size_t v) const {
      Ints levels = Isa::load_bytes(block + kHeader, v % kStored);
      if constexpr (kBits == 4) levels = v < kStored ? levels & kTop : levels >> 4;
      return __builtin_convertvector(levels, Floats) * step + base;
    }
  };
};

// Each element rounded to a narrower type.
template <class Element>
struct Cast {
  static constexpr size_t kBytes = kCodecBlock * Element::kSize;
  static constexpr bool kFeedback = false;

  static void encode(Block& values, size_t, std::byte* block, const auto&) {
    for (size_t v = 0; v < kVectors; ++v) Element::store(block, v, values[v]);
  }

  struct Reader {
    const std::byte* block;

    Floats operator[](size_t v) const { return Element::load(block, v); }
  };
};

}  // namespace
}  // namespace mixcomm
