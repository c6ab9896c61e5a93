// Vectors of floats, and the element types that are loaded into them. Include isa_portable.h or
// isa_avx2.h, which define kVectorBytes. As in loops.h, everything has internal linkage.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#include "core/dtype.h"

namespace mixcomm {
namespace {

constexpr size_t kLanes = kVectorBytes / sizeof(float);

typedef float Floats __attribute__((vector_size(kVectorBytes)));
typedef int32_t Ints __attribute__((vector_size(kVectorBytes)));
typedef uint32_t Bits __attribute__((vector_size(kVectorBytes)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kSmallestNormal = std::numeric_limits<float>::min();

template <class T>
T read(const void* from, size_t index = 0) {
  T value;
  std::memcpy(&value, static_cast<const std::byte*>(from) + index * sizeof value, sizeof value);
  return value;
}

template <class T>
void write(void* to, size_t index, T value) {
  std::memcpy(static_cast<std::byte*>(to) + index * sizeof value, &value, sizeof value);
}

inline Floats splat(float value) { return value - Floats{}; }

// Notes whether it has been shown an inf or a NaN.
class FiniteCheck {
 public:
  void show(Floats values) { seen_ |= (Bits)(values - values); }
  bool passed() const {
    uint32_t any = 0;
    for (size_t lane = 0; lane < kLanes; ++lane) any |= seen_[lane];
    return any << 1 == 0;
  }

 private:
  Bits seen_{};
};

template <class Combine>
float fold_lanes(Floats values, Combine combine) {
  float lanes[kLanes];
  write(lanes, 0, values);
#pragma GCC unroll 4
  for (size_t half = kLanes / 2; half > 0; half /= 2) {
#pragma GCC unroll 4
    for (size_t lane = 0; lane < half; ++lane)
      lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

constexpr auto kPlus = [](auto a, auto b) { return a + b; };
constexpr auto kLesser = [](auto a, auto b) { return a < b ? a : b; };
constexpr auto kGreater = [](auto a, auto b) { return a > b ? a : b; };

// To nearest even, for magnitudes below 2^22.
template <class T>
T round_small(T value) {
  return (value + 0x1.8p23f) - 0x1.8p23f;
}

// Element types: `load` and `store` take the index of a vector, and `store` returns what it kept.

struct Float32 {
  static constexpr size_t kSize = 4;
  static Floats load(const std::byte* from, size_t v) { return read<Floats>(from, v); }
  static Floats store(std::byte* to, size_t v, Floats values) {
    write(to, v, values);
    return values;
  }
};

template <class Isa>
struct BFloat16 {
  static constexpr size_t kSize = 2;
  static Floats load(const std::byte* from, size_t v) {
    return (Floats)(Isa::load_shorts(from, v) << 16);
  }
  static Floats store(std::byte* to, size_t v, Floats values) {
    const Bits rounded = (Bits)values + 0x7fff + (((Bits)values >> 16) & 1);
    const Bits kept = values == values ? rounded >> 16 : Bits{} + 0x7fc0;
    Isa::store_shorts(to, v, kept);
    return (Floats)(kept << 16);
  }
};

template <class Isa, class Body>
auto with_element(Scalar scalar, const Body& body) {
  if (scalar == Scalar::BFloat16) return body(BFloat16<Isa>{});
  if (scalar == Scalar::Float16) return body(typename Isa::Float16{});
  return body(Float32{});
}

// The CPU's own prefetcher stops at each page's end, and falls behind while a block is worked on.
constexpr size_t kPrefetchBytes = 2048;

inline void prefetch_beyond(const void* block, size_t offset) {
  if (offset % 64 == 0)
    __builtin_prefetch(static_cast<const char*>(block) + offset + kPrefetchBytes);
}

}  // namespace
}  // namespace mixcomm
