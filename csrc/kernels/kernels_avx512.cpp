// Only the reductions of 16-bit floats are limited by arithmetic, and so gain from wider vectors.
#include <immintrin.h>

#include <cstddef>

constexpr size_t kVectorBytes = 64;

#include "kernels/loops.h"

namespace mixcomm {
namespace {

// The forms without a mask make GCC 12 warn of an uninitialised value.
constexpr __mmask16 kAll = 0xffff;

struct Float16 {
  using Element = float;
  static constexpr int kWidth = 2;
  static void decode(Bits bits, Floats* values) {
    values[0] = _mm512_maskz_cvtph_ps(kAll, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)bits, 0));
    values[1] = _mm512_maskz_cvtph_ps(kAll, _mm512_maskz_extracti64x4_epi64(0xf, (__m512i)bits, 1));
  }
  static Bits encode(const Floats* values) {
    const __m256i low = _mm512_maskz_cvtps_ph(kAll, values[0], _MM_FROUND_TO_NEAREST_INT);
    const __m256i high = _mm512_maskz_cvtps_ph(kAll, values[1], _MM_FROUND_TO_NEAREST_INT);
    return (Bits)_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(low), high, 1);
  }
};

Bits interleave(Bits even, Bits odd) {
  return (Bits)_mm512_mask_blend_epi16(0xaaaaaaaa, (__m512i)even, (__m512i)odd);
}

}  // namespace

Reducer find_avx512_reducer(Scalar scalar, Reduction reduction) {
  if (scalar == Scalar::Float16) return for_float<Float16>(reduction);
  if (scalar == Scalar::BFloat16) return for_float<BlendedBFloat16<interleave>>(reduction);
  return kAvx2Kernels.find_reducer(scalar, reduction);
}

}  // namespace mixcomm
