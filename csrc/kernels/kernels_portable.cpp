#include <cstddef>

// What SSE2 and NEON both have.
constexpr size_t kVectorBytes = 16;

#include "kernels/loops.h"

namespace mixcomm {
namespace {

// IEEE half precision by integer arithmetic, on even and odd elements as for bfloat16.
struct Float16 {
  using Element = float;
  static constexpr int kWidth = 2;
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1 << 23);  // 2^-14
  static constexpr uint32_t kOverflow = kRebias + (31 << 23);       // 2^16
  static constexpr uint32_t kInfinity = 0xff << 23;

  static Floats widen(Bits half) {
    const Bits normal = ((half & 0x7fff) << 13) + kRebias;
    const Bits subnormal = (Bits)((Floats)(normal + (1 << 23)) - 0x1p-14f);
    const Bits magnitude = normal >= kOverflow        ? normal + kRebias
                           : normal < kSmallestNormal ? subnormal
                                                      : normal;
    return (Floats)(magnitude | ((half & 0x8000) << 16));
  }

  static Bits narrow(Floats value) {
    const Bits magnitude = (Bits)value & 0x7fffffff;
    const Bits normal = (magnitude - kRebias + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    // Adding a half rounds to the subnormals' grid, and leaves the result in the low bits.
    const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) & 0x7ff;
    const Bits nan = 0x7e00 | ((magnitude >> 13) & 0x3ff);
    const Bits half = magnitude > kInfinity         ? nan
                      : magnitude >= kOverflow      ? Bits{} + 0x7c00
                      : magnitude < kSmallestNormal ? subnormal
                                                    : normal;
    return half | (((Bits)value >> 16) & 0x8000);
  }

  static void decode(Bits bits, Floats* values) {
    values[0] = widen(bits);
    values[1] = widen(bits >> 16);
  }
  static Bits encode(const Floats* values) { return narrow(values[0]) | (narrow(values[1]) << 16); }
};

void copy(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }

}  // namespace

const Kernels kPortableKernels{"portable", find_reducer<Float16>, copy, copy_together, copy};

}  // namespace mixcomm
