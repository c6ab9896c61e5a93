#pragma once

#include <immintrin.h>

#include <cstddef>

constexpr size_t kVectorBytes = 32;

#include "kernels/vectors.h"

namespace mixcomm {
namespace {

// See isa_portable.h for what each of these does.
struct Avx2 {
  static uint32_t gather_bits(Ints mask) { return _mm256_movemask_ps((__m256)mask); }
  static Bits spread_bits(uint32_t word, size_t v) {
    return (Bits{} + word) << (Bits{31, 30, 29, 28, 27, 26, 25, 24} - uint32_t(v * kLanes));
  }

  static Ints nearest(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }

  static Ints load_bytes(const std::byte* from, size_t v) {
    return (Ints)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from, v)));
  }
  static void store_clamped_bytes(std::byte* to, const Ints (&values)[4]) {
    const __m256i shuffled =
        _mm256_packus_epi16(_mm256_packs_epi32((__m256i)values[0], (__m256i)values[1]),
                            _mm256_packs_epi32((__m256i)values[2], (__m256i)values[3]));
    write(to, 0,
          (Bits)_mm256_permutevar8x32_epi32(shuffled, (__m256i)Ints{0, 4, 1, 5, 2, 6, 3, 7}));
  }

  static Bits load_shorts(const std::byte* from, size_t v) {
    return (Bits)_mm256_cvtepu16_epi32(_mm_loadu_si128((const __m128i*)from + v));
  }
  static void store_shorts(std::byte* to, size_t v, Bits values) {
    _mm_storeu_si128((__m128i*)to + v,
                     _mm_packus_epi32(_mm256_castsi256_si128((__m256i)values),
                                      _mm256_extracti128_si256((__m256i)values, 1)));
  }

  static void store_past_cache(float* to, Floats values) { _mm256_stream_ps(to, values); }
  static void finish_stores() { _mm_sfence(); }

  struct Float16 {
    static constexpr size_t kSize = 2;
    static Floats load(const std::byte* from, size_t v) {
      return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from + v));
    }
    static Floats store(std::byte* to, size_t v, Floats values) {
      const __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128((__m128i*)to + v, halves);
      return _mm256_cvtph_ps(halves);
    }
  };
};

}  // namespace
}  // namespace mixcomm
