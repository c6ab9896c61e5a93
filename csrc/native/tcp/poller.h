#pragma once

#include <poll.h>

#include <vector>

#include "core/wait.h"

namespace mixcomm {

// The sockets that a thread waits for. It can stand in for a Doorbell in `wait_until`.
class Poller {
 public:
  void clear() {
    sockets_.clear();
    flags_.clear();
    expects_more_ = false;
  }
  // Sets `ready` when the socket has one of `events`, or an error.
  void add(int fd, short events, bool& ready) {
    sockets_.push_back({fd, events, 0});
    flags_.push_back(&ready);
  }
  // Something is awaited that no socket here will announce, so sleeps must be short.
  void expect_more() { expects_more_ = true; }
  bool expects_more() const { return expects_more_; }
  bool empty() const { return sockets_.empty() && !expects_more_; }

  // Returns whether any socket is ready.
  bool look() {
    if (sockets_.empty() || poll(sockets_.data(), sockets_.size(), 0) <= 0) return false;
    for (size_t i = 0; i < sockets_.size(); ++i) *flags_[i] |= sockets_[i].revents != 0;
    return true;
  }

  // It touches no flag itself, so a copy may sleep while another thread uses the sockets.
  template <class Ready>
  bool sleep_unless(Ready&& ready, Seconds limit) {
    const int limit_ms = milliseconds(limit);
    for (int slept = 0; slept < limit_ms; slept += expects_more_ ? 1 : limit_ms) {
      if (ready()) return true;
      poll(sockets_.data(), sockets_.size(), expects_more_ ? 1 : limit_ms);
    }
    return false;
  }

 private:
  std::vector<pollfd> sockets_;
  std::vector<bool*> flags_;
  bool expects_more_ = false;
};

}  // namespace mixcomm
