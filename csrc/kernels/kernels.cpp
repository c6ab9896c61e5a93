#include "kernels/kernels.h"

#include <atomic>
#include <bit>
#include <vector>

namespace mixcomm {
namespace {

std::vector<const Kernels*> find_kernels() {
  std::vector sets = {&kPortableKernels};
#if defined(__x86_64__)
  __builtin_cpu_init();
  // No CPU has AVX2 without F16C, and older compilers cannot ask for the latter.
  if (__builtin_cpu_supports("avx2")) sets.push_back(&kAvx2Kernels);
  // The Xeons from before VBMI2 lower their clock for AVX-512, which would slow the program.
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi2")) {
    static Kernels avx512 = kAvx2Kernels;
    avx512.name = "avx512";
    avx512.find_reducer = find_avx512_reducer;
    sets.push_back(&avx512);
  }
#endif
  return sets;
}

const std::vector<const Kernels*> available = find_kernels();
std::atomic<const Kernels*> chosen = available.back();

}  // namespace

std::span<const Kernels* const> available_kernels() { return available; }

const Kernels& kernels() { return *chosen.load(std::memory_order_relaxed); }

void use_kernels(const Kernels& kernels) { chosen = &kernels; }

float headroom_factor(int terms) { return 1.0f / std::bit_ceil(static_cast<unsigned>(terms)); }

}  // namespace mixcomm
