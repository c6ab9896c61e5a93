#pragma once

#include <bit>
#include <cstddef>

// What SSE2 and NEON both have.
constexpr size_t kVectorBytes = 16;

#include "kernels/half.h"
#include "kernels/vectors.h"

namespace mixcomm {
namespace {

static_assert(std::endian::native == std::endian::little, "payloads are little-endian");

// The steps that an instruction set may have a better way to do. `v` is the index of a vector.
struct Portable {
  typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
  typedef uint16_t Shorts __attribute__((vector_size(2 * kLanes)));
  static constexpr Bits kLaneBits{1, 2, 4, 8};

  // A bit for each lane of a comparison, the first lane lowest.
  static uint32_t gather_bits(Ints mask) {
    const Bits bits = (Bits)mask & kLaneBits;
    return bits[0] | bits[1] | bits[2] | bits[3];
  }
  // The reverse, from the `v`th group of bits. Only each lane's top bit counts.
  static Bits spread_bits(uint32_t word, size_t v) {
    const Bits bits = kLaneBits << (v * kLanes);
    return (Bits)((word & bits) == bits);
  }

  // Ties go to even, and a NaN to -256 or less. Other values must be small.
  static Ints nearest(Floats values) {
    return __builtin_convertvector(round_small(kGreater(values, splat(-256))), Ints);
  }

  static Ints load_bytes(const std::byte* from, size_t v) {
    return __builtin_convertvector(__builtin_convertvector(read<Bytes>(from, v), Shorts), Ints);
  }
  static void store_clamped_bytes(std::byte* to, const Ints (&values)[4]) {
    for (size_t v = 0; v < 4; ++v) {
      const Ints clamped = kLesser(kGreater(values[v], Ints{}), Ints{} + 255);
      write(to, v, __builtin_convertvector(__builtin_convertvector(clamped, Shorts), Bytes));
    }
  }

  static Bits load_shorts(const std::byte* from, size_t v) {
    return __builtin_convertvector(read<Shorts>(from, v), Bits);
  }
  static void store_shorts(std::byte* to, size_t v, Bits values) {
    write(to, v, __builtin_convertvector(values, Shorts));
  }

  static void store_past_cache(float* to, Floats values) { write(to, 0, values); }
  static void finish_stores() {}

  struct Float16 : Halves<Floats, Bits> {
    static constexpr size_t kSize = 2;
    static Floats load(const std::byte* from, size_t v) { return widen(load_shorts(from, v)); }
    static Floats store(std::byte* to, size_t v, Floats values) {
      const Bits half = narrow(values);
      store_shorts(to, v, half);
      return widen(half);
    }
  };
};

}  // namespace
}  // namespace mixcomm
