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

Bits interleave(Bits even, Bits odd) {
  return (Bits)_mm256_blend_epi16((__m256i)even, (__m256i)odd, 0xaa);
}

// Copies whole cache lines of the destination with `store`, and the ragged ends with memcpy.
template <size_t kStreams, class Store>
void copy_lines(std::byte* to, const std::byte* from, size_t bytes, Store store) {
  if (bytes < kShortCopy) return void(std::memcpy(to, from, bytes));
  size_t at = -reinterpret_cast<uintptr_t>(to) % kCacheLine;
  std::memcpy(to, from, at);
  const size_t apart = (bytes - at) / kStreams / kCacheLine * kCacheLine;
  for (const size_t end = at + apart; at < end; at += kCacheLine) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const size_t line = at + stream * apart;
      if (kStreams == 1) __builtin_prefetch(from + line + kPrefetchBytes);
      for (size_t v = 0; v < kCacheLine / kVectorBytes; ++v) {
        store(reinterpret_cast<Bits*>(to + line) + v,
              reinterpret_cast<const Whole::Unaligned*>(from + line)[v]);
      }
    }
  }
  at += (kStreams - 1) * apart;
  std::memcpy(to + at, from + at, bytes - at);
}

// Both halves at once keep more cache misses in flight than prefetching does: a broadcast of
// 128 MiB measured 1.15 times as fast. Nor do they reach into lines that a peer is still writing.
void copy_by_halves(std::byte* to, const std::byte* from, size_t bytes) {
  copy_lines<2>(to, from, bytes, [](Bits* place, Bits bits) { *place = bits; });
}

void copy_past_cache(std::byte* to, const std::byte* from, size_t bytes) {
  copy_lines<1>(to, from, bytes, [](Bits* place, Bits bits) {
    _mm256_stream_si256((__m256i*)place, (__m256i)bits);
  });
  _mm_sfence();
}

}  // namespace

const Kernels kAvx2Kernels{"avx2",
                           find_reducer<Float16, BlendedBFloat16<interleave>>,
                           copy_by_halves,
                           copy_together,
                           copy_past_cache,
                           kConversions<Float16>,
                           kConversions<BFloat16>,
                           largest_magnitude};

}  // namespace mixcomm
