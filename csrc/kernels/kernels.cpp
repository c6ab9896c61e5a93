#include "kernels/kernels.h"

#include <atomic>
#include <bit>

namespace mixcomm {
namespace {

const Kernels* best_kernels() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // No CPU has AVX2 without F16C, and older compilers cannot ask for the latter.
  if (__builtin_cpu_supports("avx2")) return &kAvx2Kernels;
#endif
  return &kPortableKernels;
}

std::atomic<const Kernels*> chosen = best_kernels();

}  // namespace

const Kernels& kernels() { return *chosen.load(std::memory_order_relaxed); }

void use_portable_kernels(bool portable) { chosen = portable ? &kPortableKernels : best_kernels(); }

float headroom_factor(int terms) { return 1.0f / std::bit_ceil(static_cast<unsigned>(terms)); }

}  // namespace mixcomm
