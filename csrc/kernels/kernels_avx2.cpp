#include <immintrin.h>

#include <cstddef>

constexpr size_t kVectorBytes = 32;

#include "kernels/copy_loops.h"

namespace mixcomm {
namespace {

struct Float16 {
  using Element = float;
  static constexpr int kWidth = 2;
  static void decode(Bits bits, Floats* values) {
    values[0] = _mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)bits));
    values[1] = _mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)bits, 1));
  }
  static Bits encode(const Floats* values) {
    return (Bits)_mm256_set_m128i(_mm256_cvtps_ph(values[1], _MM_FROUND_TO_NEAREST_INT),
                                  _mm256_cvtps_ph(values[0], _MM_FROUND_TO_NEAREST_INT));
  }
  static Floats to_floats(Shorts bits) { return _mm256_cvtph_ps((__m128i)bits); }
  static Shorts from_floats(Floats values) {
    return (Shorts)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  }
};

// Rounds all sixteen elements at once, which takes fewer instructions than twice eight.
struct BlendedBFloat16 : BFloat16 {
  static Bits encode(const Floats* values) {
    using Halves = Vector<uint16_t>;
    const Bits even = (Bits)values[0], odd = (Bits)values[1];
    const auto kept = (Halves)_mm256_blend_epi16((__m256i)(even >> 16), (__m256i)odd, 0xaa);
    const auto cut = (Halves)_mm256_blend_epi16((__m256i)even, (__m256i)(odd << 16), 0xaa);
    // Up if more than a half is cut off; an odd last bit tips an exact half over.
    const auto round_up = (Vector<int16_t>)((cut | (kept & 1)) ^ 0x8000) > 0;
    return (Bits)(kept - (Halves)round_up);
  }
};

void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  copy_lines<1>(to, from, bytes, [](Bits* place, Bits bits) {
    _mm256_stream_si256((__m256i*)place, (__m256i)bits);
  });
  _mm_sfence();
}

}  // namespace

const Kernels kAvx2Kernels{"avx2",
                           find_reducer<Float16, BlendedBFloat16>,
                           copy_by_halves,
                           copy_together,
                           copy_past_cache,
                           kConversions<Float16>,
                           kConversions<BFloat16>,
                           largest_magnitude};

}  // namespace mixcomm
