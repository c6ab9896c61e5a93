#include <cstddef>

// What SSE2 and NEON both have.
constexpr size_t kVectorBytes = 16;

#include "kernels/copy_loops.h"
#include "kernels/half.h"

namespace mixcomm {
namespace {

// On even and odd elements, as for bfloat16.
struct Float16 : Halves<Floats, Bits> {
  using Element = float;
  static constexpr int kWidth = 2;

  static void decode(Bits bits, Floats* values) {
    values[0] = widen(bits);
    values[1] = widen(bits >> 16);
  }
  static Bits encode(const Floats* values) { return narrow(values[0]) | (narrow(values[1]) << 16); }
  static Floats to_floats(Shorts bits) { return widen(__builtin_convertvector(bits, Bits)); }
  static Shorts from_floats(Floats values) {
    return __builtin_convertvector(narrow(values), Shorts);
  }
};

void copy(std::byte* to, const std::byte* from, size_t bytes) { std::memcpy(to, from, bytes); }

}  // namespace

const Kernels kPortableKernels{"portable",
                               find_reducer<Float16>,
                               copy,
                               copy_together,
                               copy,
                               kConversions<Float16>,
                               kConversions<BFloat16>,
                               largest_magnitude};

}  // namespace mixcomm
