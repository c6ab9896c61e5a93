#include <immintrin.h>

#include <cstddef>

constexpr size_t kVectorBytes = 64;

#include "kernels/copy_loops.h"

namespace mixcomm {
namespace {

// GCC 12 warns of an uninitialised value in the conversions that take no mask.
constexpr __mmask16 kAllLanes = 0xffff;

struct Float16 {
  using Element = float;
  static constexpr int kWidth = 2;
  static void decode(Bits bits, Floats* values) {
    values[0] = to_floats((Shorts)_mm512_maskz_extracti64x4_epi64(0xf, (__m512i)bits, 0));
    values[1] = to_floats((Shorts)_mm512_maskz_extracti64x4_epi64(0xf, (__m512i)bits, 1));
  }
  static Bits encode(const Floats* values) {
    const auto low = _mm512_castsi256_si512((__m256i)from_floats(values[0]));
    return (Bits)_mm512_mask_inserti64x4(low, 0xff, low, (__m256i)from_floats(values[1]), 1);
  }
  static Floats to_floats(Shorts bits) { return _mm512_maskz_cvtph_ps(kAllLanes, (__m256i)bits); }
  static Shorts from_floats(Floats values) {
    return (Shorts)_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT);
  }
};

void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  copy_lines<1>(to, from, bytes, [](Bits* place, Bits bits) {
    _mm512_stream_si512((__m512i*)place, (__m512i)bits);
  });
  _mm_sfence();
}

}  // namespace

const Kernels kAvx512Kernels{
    "avx512",        find_reducer<Float16>, copy_by_halves,         copy_together,
    copy_past_cache, kConversions<Float16>, kConversions<BFloat16>, largest_magnitude};

}  // namespace mixcomm
