#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "control/mesh.h"
#include "core/progress.h"

namespace mixcomm {

// The file and line that a thread of the embedding language has reached. It may block for long.
inline std::string (*call_site_of)(pthread_t) = [](pthread_t) { return std::string(); };

// Runs `call_site_of` apart from the control thread, which must never wait for the GIL. So a
// call pays nothing for having its file and line named when it stalls.
class StackSampler {
 public:
  void start(pthread_t thread) {
    if (sample_) return;
    sample_ = std::make_shared<Sample>();
    ProgressThread::with_gil().add([sample = sample_, thread] {
      sample->call_site = call_site_of(thread);
      sample->done = true;
      ControlMesh::tick_now();
      return std::nullopt;
    });
  }

  // Each sample's result, once. It is empty if the call site is unknown.
  std::optional<std::string> take() {
    if (!sample_ || !sample_->done) return std::nullopt;
    return std::exchange(sample_, {})->call_site;
  }

 private:
  struct Sample {
    std::string call_site;
    std::atomic<bool> done = false;
  };
  std::shared_ptr<Sample> sample_;
};

}  // namespace mixcomm
