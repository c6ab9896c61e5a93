// The sizes that follow this machine's caches.
#pragma once

#include <cstddef>

namespace mixcomm {

// Of one core, rounded down to a power of two.
size_t l2_cache_bytes();
// Whether an output of this size is better written past the cache.
bool outgrows_cache(size_t bytes);

}  // namespace mixcomm
