// The loops, written once on the compiler's vector types and compiled per instruction set.
// The including file defines kVectorBytes first. Everything here has internal linkage, so that
// the linker cannot hand one set's instructions to another.
#pragma once

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/kernels.h"

namespace mixcomm {
namespace {

template <class T>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename VectorOf<T>::Type;
using Bits = Vector<uint32_t>;
using Floats = Vector<float>;

// A format says how one vector of stored bits becomes kWidth vectors to compute on, and back.
template <class T>
struct Plain {
  using Element = T;
  static constexpr int kWidth = 1;
  static void decode(Bits bits, Vector<T>* values) { values[0] = (Vector<T>)bits; }
  static Bits encode(const Vector<T>* values) { return (Bits)values[0]; }
};

// Even and odd elements are widened where they lie, which needs no shuffle.
struct BFloat16 {
  using Element = float;
  static constexpr int kWidth = 2;
  static void decode(Bits bits, Floats* values) {
    values[0] = (Floats)(bits << 16);
    values[1] = (Floats)(bits & 0xffff0000);
  }
  // To nearest even. A NaN made from bfloat16 inputs has no low bits, so it cannot carry over.
  static Bits round(Floats value) { return (Bits)value + 0x7fff + (((Bits)value >> 16) & 1); }
  static Bits encode(const Floats* values) {
    return (round(values[0]) >> 16) | (round(values[1]) & 0xffff0000);
  }
};

// `b != b` lets a NaN win from either side, as in NumPy and torch.
template <Reduction reduction, class V>
V combine(V a, V b) {
  using enum Reduction;
  if constexpr (reduction == Sum || reduction == Avg) return a + b;
  if constexpr (reduction == Prod) return a * b;
  if constexpr (reduction == Min) return ((b < a) | (b != b)) ? b : a;
  if constexpr (reduction == Max) return ((b > a) | (b != b)) ? b : a;
  if constexpr (reduction == BAnd) return a & b;
  if constexpr (reduction == BOr) return a | b;
  if constexpr (reduction == BXor) return a ^ b;
}

// How far ahead of a stream its lines are asked for. The CPU's own prefetcher stops at each
// page's end: a 16 MiB all-reduce measured 10% faster with 1 KiB, and 1.2 to 1.4 times as fast
// again with a whole page.
constexpr size_t kPrefetchBytes = 4096;

// A stretch of whole vectors.
struct Whole {
  static constexpr int kVectors = 4;
  typedef uint32_t Unaligned __attribute__((vector_size(kVectorBytes), aligned(1), may_alias));

  Bits load(const std::byte* from, int v) const {
    if (v * kVectorBytes % kCacheLine == 0)
      __builtin_prefetch(from + v * kVectorBytes + kPrefetchBytes);
    return reinterpret_cast<const Unaligned*>(from)[v];
  }
  void store(std::byte* to, int v, Bits bits) const { reinterpret_cast<Unaligned*>(to)[v] = bits; }
};

// At most one vector.
struct Ragged {
  static constexpr int kVectors = 1;
  size_t bytes;

  Bits load(const std::byte* from, int) const {
    Bits bits{};
    std::memcpy(&bits, from, bytes);
    return bits;
  }
  void store(std::byte* to, int, Bits bits) const { std::memcpy(to, &bits, bytes); }
};

template <class Format, Reduction reduction, class Stretch>
[[gnu::always_inline]] inline void reduce_stretch(const ReduceArgs& args, size_t at,
                                                  Stretch stretch) {
  using Element = typename Format::Element;
  Vector<Element> total[Stretch::kVectors][Format::kWidth];
#pragma GCC unroll 4
  for (int v = 0; v < Stretch::kVectors; ++v) {
    Format::decode(stretch.load(args.sources[0] + at, v), total[v]);
  }
  for (int source = 1; source < args.source_count; ++source) {
#pragma GCC unroll 4
    for (int v = 0; v < Stretch::kVectors; ++v) {
      Vector<Element> next[Format::kWidth];
      Format::decode(stretch.load(args.sources[source] + at, v), next);
      for (int i = 0; i < Format::kWidth; ++i)
        total[v][i] = combine<reduction>(total[v][i], next[i]);
    }
  }
  Bits result[Stretch::kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < Stretch::kVectors; ++v) {
    if constexpr (reduction == Reduction::Avg) {
      for (auto& value : total[v]) value /= static_cast<Element>(args.divisor);
    }
    result[v] = Format::encode(total[v]);
    stretch.store(args.destination + at, v, result[v]);
  }
  if (!args.second_destination) return;
#pragma GCC unroll 4
  for (int v = 0; v < Stretch::kVectors; ++v)
    stretch.store(args.second_destination + at, v, result[v]);
}

template <class Format, Reduction reduction>
void reduce(const ReduceArgs& shared_args) {
  const ReduceArgs args = shared_args;  // a local copy cannot alias the stores
  constexpr size_t kStride = Whole::kVectors * kVectorBytes;
  size_t at = 0;
  for (; at + kStride <= args.bytes; at += kStride) {
    reduce_stretch<Format, reduction>(args, at, Whole{});
  }
  for (; at < args.bytes; at += kVectorBytes) {
    const size_t left = args.bytes - at;
    reduce_stretch<Format, reduction>(args, at, Ragged{left < kVectorBytes ? left : kVectorBytes});
  }
}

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

template <class Real>
void multiply_complex(const ReduceArgs& args) {
  struct Complex {
    Real re, im;
  };
  for (size_t at = 0; at < args.bytes; at += sizeof(Complex)) {
    Complex a, b;
    std::memcpy(&a, args.sources[0] + at, sizeof a);
    for (int source = 1; source < args.source_count; ++source) {
      std::memcpy(&b, args.sources[source] + at, sizeof b);
      a = {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    }
    std::memcpy(args.destination + at, &a, sizeof a);
    if (args.second_destination) std::memcpy(args.second_destination + at, &a, sizeof a);
  }
}

template <class Format, Reduction... allowed>
Reducer one_of(Reduction reduction) {
  Reducer found = nullptr;
  ((found = reduction == allowed ? reduce<Format, allowed> : found), ...);
  return found;
}

template <class Format>
Reducer for_float(Reduction reduction) {
  using enum Reduction;
  return one_of<Format, Sum, Avg, Prod, Min, Max>(reduction);
}

template <class T>
Reducer for_integer(Reduction reduction) {
  using enum Reduction;
  if (reduction == Min || reduction == Max) return one_of<Plain<T>, Min, Max>(reduction);
  // Unsigned arithmetic wraps to the same bits, without undefined behaviour.
  return one_of<Plain<std::make_unsigned_t<T>>, Sum, Prod, BAnd, BOr, BXor>(reduction);
}

template <class Real>
Reducer for_complex(Reduction reduction) {
  using enum Reduction;
  return reduction == Prod ? multiply_complex<Real> : one_of<Plain<Real>, Sum, Avg>(reduction);
}

Reducer for_bool(Reduction reduction) {
  using enum Reduction;
  if (reduction == Sum || reduction == Max) reduction = BOr;
  if (reduction == Prod || reduction == Min) reduction = BAnd;
  return one_of<Plain<uint8_t>, BAnd, BOr, BXor>(reduction);
}

template <class Float16, class Brain16 = BFloat16>
Reducer find_reducer(Scalar scalar, Reduction reduction) {
  switch (scalar) {
      // clang-format off
    case Scalar::Bool:       return for_bool(reduction);
    case Scalar::Int8:       return for_integer<int8_t>(reduction);
    case Scalar::Int16:      return for_integer<int16_t>(reduction);
    case Scalar::Int32:      return for_integer<int32_t>(reduction);
    case Scalar::Int64:      return for_integer<int64_t>(reduction);
    case Scalar::UInt8:      return for_integer<uint8_t>(reduction);
    case Scalar::UInt16:     return for_integer<uint16_t>(reduction);
    case Scalar::UInt32:     return for_integer<uint32_t>(reduction);
    case Scalar::UInt64:     return for_integer<uint64_t>(reduction);
    case Scalar::Float16:    return for_float<Float16>(reduction);
    case Scalar::BFloat16:   return for_float<Brain16>(reduction);
    case Scalar::Float32:    return for_float<Plain<float>>(reduction);
    case Scalar::Float64:    return for_float<Plain<double>>(reduction);
    case Scalar::Complex64:  return for_complex<float>(reduction);
    case Scalar::Complex128: return for_complex<double>(reduction);
    default:                 return nullptr;
      // clang-format on
  }
}

}  // namespace
}  // namespace mixcomm
