#pragma once

#include <cstdint>
#include <mutex>

#include "core/wait.h"

namespace mixcomm {

// While one lives, a write to the page at `place` survives the truncation of the file that is
// mapped there. The kernel answers such a write with SIGBUS, and the handler puts a blank page in.
// A system call for each write would need no handler, but adds 2.4 µs to a call on ext4.
class MappedWrite {
 public:
  // `now` is in nanoseconds.
  MappedWrite(void* place, int64_t now);
  MappedWrite(const MappedWrite&) = delete;
  ~MappedWrite();

  bool was_lost() const;

 private:
  const std::lock_guard<SpinLock> lock_;
};

}  // namespace mixcomm
