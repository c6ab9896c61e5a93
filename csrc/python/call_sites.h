#pragma once

#include <optional>

#include "python/python.h"

namespace mixcomm {

// While one lives, the calls and waits of this thread, which must hold the GIL as it is made,
// are recorded with the line that its program has reached.
class AtCallSite {
 public:
  explicit AtCallSite(const CallRecorder& recorder) {
    if (recorder.is_on()) enter();
  }

 private:
  void enter();

  std::optional<Origin::Scope> scope_;
};

}  // namespace mixcomm
