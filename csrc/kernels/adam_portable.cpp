#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels/isa_portable.h"
// The loops come second, since they need the width of a vector.
#include "kernels/adam_loops.h"
#include "kernels/kernels.h"

namespace mixcomm {
namespace {

struct Isa : Portable {
  static Floats sqrt(Floats values) {
#if defined(__aarch64__)
    return (Floats)vsqrtq_f32((float32x4_t)values);
#else
    for (size_t lane = 0; lane < kLanes; ++lane) values[lane] = __builtin_sqrtf(values[lane]);
    return values;
#endif
  }
};

}  // namespace

const AdamKernels kPortableAdamKernels = AdamLoops<Isa>::kKernels;

const AdamKernels& adam_kernels() {
#if defined(__x86_64__)
  if (&kernels() != &kPortableKernels) return kAvx2AdamKernels;
#endif
  return kPortableAdamKernels;
}

}  // namespace mixcomm
