// The loops, written once on the compiler's vector types and compiled per instruction set.
// The including file defines kVectorBytes first. Everything here has internal linkage, so that
// the linker cannot hand one set's instructions to another.
#pragma once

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
// As many 16-bit elements as Floats has lanes.
typedef uint16_t Shorts __attribute__((vector_size(kVectorBytes / 2)));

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
  static Floats to_floats(Shorts bits) {
    return (Floats)(__builtin_convertvector(bits, Bits) << 16);
  }
  static Shorts from_floats(Floats values) {
    return __builtin_convertvector(round(values) >> 16, Shorts);
  }
};

// Rounds both vectors at once, in fewer instructions. `interleave` takes the even 16-bit lanes from
// its first argument and the odd ones from its second.
template <Bits (*interleave)(Bits, Bits)>
struct BlendedBFloat16 : BFloat16 {
  static Bits encode(const Floats* values) {
    using Halves = Vector<uint16_t>;
    const Bits even = (Bits)values[0], odd = (Bits)values[1];
    const auto kept = (Halves)interleave(even >> 16, odd),
               cut = (Halves)interleave(even, odd << 16);
    // Up if more than a half is cut off; an odd last bit tips an exact half over.
    const auto round_up = (Vector<int16_t>)((cut | (kept & 1)) ^ 0x8000) > 0;
    return (Bits)(kept - (Halves)round_up);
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

// bfloat16 has the range of its float32 accumulator, so a sum can overflow where the mean does not.
template <class Format, Reduction reduction>
constexpr bool kNeedsHeadroom = reduction == Reduction::Avg && std::is_base_of_v<BFloat16, Format>;

template <class Format, Reduction reduction, class Stretch>
[[gnu::always_inline]] inline void reduce_stretch(const ReduceArgs& args, size_t at, float headroom,
                                                  Stretch stretch) {
  using Element = typename Format::Element;
  const auto load = [&](int source, int v, Vector<Element>* values) __attribute__((always_inline)) {
    Format::decode(stretch.load(args.sources[source] + at, v), values);
    if constexpr (kNeedsHeadroom<Format, reduction>) {
      for (int i = 0; i < Format::kWidth; ++i) values[i] *= headroom;
    }
  };
  Vector<Element> total[Stretch::kVectors][Format::kWidth];
#pragma GCC unroll 4
  for (int v = 0; v < Stretch::kVectors; ++v) load(0, v, total[v]);
  for (int source = 1; source < args.source_count; ++source) {
#pragma GCC unroll 4
    for (int v = 0; v < Stretch::kVectors; ++v) {
      Vector<Element> next[Format::kWidth];
      load(source, v, next);
      for (int i = 0; i < Format::kWidth; ++i)
        total[v][i] = combine<reduction>(total[v][i], next[i]);
    }
  }
  Bits result[Stretch::kVectors];
#pragma GCC unroll 4
  for (int v = 0; v < Stretch::kVectors; ++v) {
    if constexpr (reduction == Reduction::Avg) {
      for (auto& value : total[v]) value /= static_cast<Element>(args.divisor * headroom);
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
  const float headroom = kNeedsHeadroom<Format, reduction> ? headroom_factor(args.source_count) : 1;
  constexpr size_t kStride = Whole::kVectors * kVectorBytes;
  size_t at = 0;
  for (; at + kStride <= args.bytes; at += kStride) {
    reduce_stretch<Format, reduction>(args, at, headroom, Whole{});
  }
  for (; at < args.bytes; at += kVectorBytes) {
    const size_t left = args.bytes - at;
    reduce_stretch<Format, reduction>(args, at, headroom,
                                      Ragged{left < kVectorBytes ? left : kVectorBytes});
  }
}

// Calls `body(at, count)` for each vector's worth of elements. Only the last count is not constant.
template <size_t kLanes, class Body>
[[gnu::always_inline]] inline void for_vectors(size_t count, Body body) {
  size_t at = 0;
  for (; at + kLanes <= count; at += kLanes) body(at, std::integral_constant<size_t, kLanes>{});
  if (at < count) body(at, count - at);
}

template <class Format>
void widen(std::byte* to, const std::byte* from, size_t count, float factor) {
  for_vectors<kVectorBytes / 4>(count, [=](size_t at, auto lanes) {
    Shorts bits{};
    std::memcpy(&bits, from + 2 * at, 2 * lanes);
    const Floats values = Format::to_floats(bits) * factor;
    std::memcpy(to + 4 * at, &values, 4 * lanes);
  });
}

template <class Format>
void narrow(std::byte* to, const std::byte* from, size_t count, float divisor) {
  for_vectors<kVectorBytes / 4>(count, [=](size_t at, auto lanes) {
    Floats values{};
    std::memcpy(&values, from + 4 * at, 4 * lanes);
    const Shorts bits = Format::from_floats(values / divisor);
    std::memcpy(to + 2 * at, &bits, 2 * lanes);
  });
}

template <class Format>
constexpr Conversions kConversions{widen<Format>, narrow<Format>};

inline uint16_t largest_magnitude(const std::byte* from, size_t count) {
  Vector<int16_t> largest{};
  for_vectors<kVectorBytes / 2>(count, [&](size_t at, auto lanes) {
    __builtin_prefetch(from + 2 * at + kPrefetchBytes);
    Vector<int16_t> bits{};
    std::memcpy(&bits, from + 2 * at, 2 * lanes);
    bits &= 0x7fff;
    largest = bits > largest ? bits : largest;
  });
  int16_t result = 0;
  for (size_t i = 0; i < kVectorBytes / 2; ++i) result = largest[i] > result ? largest[i] : result;
  return result;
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

inline Reducer for_bool(Reduction reduction) {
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
