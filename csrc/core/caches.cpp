#include "core/caches.h"

#include <unistd.h>

#include <algorithm>
#include <bit>

namespace mixcomm {
namespace {

// Where the C library does not know, as on most Arm machines.
constexpr size_t kUsualL2 = 1 << 20, kUsualL3 = 32 << 20;
// A larger L3 cache serves dozens of cores, so a rank cannot count on more of it.
constexpr size_t kLargestL3Share = 32 << 20;

size_t size_or(int name, size_t usual) {
  const long bytes = sysconf(name);
  return bytes > 0 ? bytes : usual;
}

const size_t l2 = std::bit_floor(size_or(_SC_LEVEL2_CACHE_SIZE, kUsualL2));
const size_t l3 = size_or(_SC_LEVEL3_CACHE_SIZE, kUsualL3);

}  // namespace

size_t l2_cache_bytes() { return l2; }

// With 32 MiB of L3, a broadcast measured level at 4 MiB, and at 16 MiB 1.2 times as fast; an
// all_gather 1.8 times.
bool outgrows_cache(size_t bytes) { return bytes >= std::min(l3, kLargestL3Share) / 4; }

}  // namespace mixcomm
