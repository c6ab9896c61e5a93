#include "kernels/isa_avx2.h"
// The loops come second, since they need the width of a vector.
#include "kernels/adam_loops.h"

namespace mixcomm {
namespace {

struct Isa : Avx2 {
  static Floats sqrt(Floats values) { return _mm256_sqrt_ps(values); }
};

}  // namespace

const AdamKernels kAvx2AdamKernels = AdamLoops<Isa>::kKernels;

}  // namespace mixcomm
