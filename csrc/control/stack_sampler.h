#pragma once

#include <pthread.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <system_error>
#include <utility>

#include "core/wait.h"

namespace mixcomm {

// The file and line that a thread of the embedding language has reached. It may block for long.
inline std::string (*call_site_of)(pthread_t) = [](pthread_t) { return std::string(); };

// Runs `call_site_of` apart from the control thread, which must never wait for the GIL. So a
// call pays nothing for having its place named when it stalls.
class StackSampler {
 public:
  void start(pthread_t thread) {
    if (search_) return;
    search_ = std::make_shared<Search>();
    try {
      start_background_thread("mixcomm-locator", [search = search_, thread] {
        search->place = call_site_of(thread);
        search->done = true;
      }).detach();
    } catch (const std::system_error&) {
      search_->done = true;
    }
  }

  // Each search's result, once. It is empty if the place is unknown.
  std::optional<std::string> take() {
    if (!search_ || !search_->done) return std::nullopt;
    return std::exchange(search_, {})->place;
  }

 private:
  struct Search {
    std::string place;
    std::atomic<bool> done = false;
  };
  std::shared_ptr<Search> search_;
};

}  // namespace mixcomm
