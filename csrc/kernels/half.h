// IEEE half precision by integer arithmetic, for instruction sets that do not convert it.
#pragma once

#include <cstdint>

namespace mixcomm {
namespace {

// Each lane of `Bits` has a half in its low 16 bits. `widen` ignores the others.
template <class Floats, class Bits>
struct Halves {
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
};

}  // namespace
}  // namespace mixcomm
