// The loops that copy, compiled per instruction set as those of loops.h are.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include "kernels/loops.h"

namespace mixcomm {
namespace {

#if defined(__SSE2__)
void store_past_cache(std::byte* to, int v, Bits bits) {
  __m128i halves[kVectorBytes / kStreamAlignment];
  std::memcpy(halves, &bits, sizeof bits);
  auto* place = reinterpret_cast<__m128i*>(to + v * kVectorBytes);
  for (const __m128i half : halves) _mm_stream_si128(place++, half);
}
void finish_stores_past_cache() { _mm_sfence(); }
#else
void store_past_cache(std::byte* to, int v, Bits bits) { Whole{}.store(to, v, bits); }
void finish_stores_past_cache() {}
#endif

template <size_t Count>
void copy_streams(const Copy* shared_copies, size_t bytes) {
  Copy copies[Count];
  std::memcpy(copies, shared_copies, sizeof copies);
  constexpr size_t kPerLine = kCacheLine / kVectorBytes;
  for (size_t at = 0; at < bytes; at += kCacheLine) {
    // Loads come first: one that follows a store at the same offset in a page would stall.
    Bits line[Count * kPerLine];
#pragma GCC unroll 12
    for (size_t i = 0; i < Count * kPerLine; ++i) {
      line[i] = Whole{}.load(copies[i / kPerLine].from + at, i % kPerLine);
    }
#pragma GCC unroll 12
    for (size_t i = 0; i < Count * kPerLine; ++i) {
      const Copy& copy = copies[i / kPerLine];
      copy.past_cache ? store_past_cache(copy.to + at, i % kPerLine, line[i])
                      : Whole{}.store(copy.to + at, i % kPerLine, line[i]);
    }
  }
  for (const Copy& copy : copies) {
    if (copy.past_cache) return finish_stores_past_cache();
  }
}

void copy_together(const Copy* copies, size_t count, size_t bytes) {
  count == 2 ? copy_streams<2>(copies, bytes) : copy_streams<3>(copies, bytes);
}

}  // namespace
}  // namespace mixcomm
