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
inline std::string (*locate_thread)(pthread_t) = [](pthread_t) { return std::string(); };

// Runs `locate_thread` apart from the control thread, which must never wait for the GIL. So a
// call pays nothing for having its place named when it stalls.
class Locator {
 public:
  void start(pthread_t thread) {
    if (search_) return;
    search_ = std::make_shared<Search>();
    try {
      start_background_thread("mixcomm-locator", [search = search_, thread] {
        search->place = locate_thread(thread);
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
