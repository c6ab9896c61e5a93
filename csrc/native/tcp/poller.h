#pragma once

#include <poll.h>
#include <sys/eventfd.h>

#include <atomic>
#include <mutex>
#include <vector>

#include "core/fork.h"
#include "core/wait.h"

namespace mixcomm {

// Ends one thread's wait for sockets, when another thread has read or written them in its place.
class Wakeup {
 public:
  void signal() {
    const std::lock_guard lock(mutex_);
    if (!is_signalled_.exchange(true) && event_) eventfd_write(event_.get(), 1);
  }
  bool take() { return is_signalled_.load() && is_signalled_.exchange(false); }

  // A descriptor is open only during the sleep, or every communicator would hold one.
  void poll(std::vector<pollfd>& sockets, int limit_ms) {
    std::unique_lock lock(mutex_);
    if (is_signalled_) return;
    event_ = Descriptor(eventfd(0, EFD_CLOEXEC));
    sockets.push_back({event_.get(), POLLIN, 0});
    lock.unlock();
    ::poll(sockets.data(), sockets.size(), limit_ms);
    lock.lock();
    sockets.pop_back();
    event_ = {};
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> is_signalled_ = false;
  Descriptor event_;
};

// The sockets that a thread waits for. It can stand in for a Doorbell in `wait_until`.
class Poller {
 public:
  explicit Poller(Wakeup* wakeup = nullptr) : wakeup_(wakeup) {}

  void clear() {
    sockets_.clear();
    flags_.clear();
    expects_more_ = false;
  }
  // Sets `ready` when the socket has one of `events`, or an error.
  void add(int fd, short events, std::atomic<bool>& ready) {
    sockets_.push_back({fd, events, 0});
    flags_.push_back(&ready);
  }
  // Something is awaited that no socket here will announce, so sleeps must be short.
  void expect_more() { expects_more_ = true; }
  bool expects_more() const { return expects_more_; }
  bool empty() const { return sockets_.empty() && !expects_more_; }

  // Returns whether any socket is ready, or the wakeup has been signalled.
  bool look() {
    const bool is_woken = wakeup_ && wakeup_->take();
    if (sockets_.empty() || poll(sockets_.data(), sockets_.size(), 0) <= 0) return is_woken;
    for (size_t i = 0; i < sockets_.size(); ++i) {
      if (sockets_[i].revents) flags_[i]->store(true, std::memory_order_relaxed);
    }
    return true;
  }

  // It touches no flag itself, so a copy may sleep while another thread uses the sockets.
  template <class Ready>
  bool sleep_unless(Ready&& ready, Seconds limit) {
    const int limit_ms = milliseconds(limit), step_ms = expects_more_ ? 1 : limit_ms;
    for (int slept = 0; slept < limit_ms; slept += step_ms) {
      if (ready()) return true;
      wakeup_ ? wakeup_->poll(sockets_, step_ms)
              : void(poll(sockets_.data(), sockets_.size(), step_ms));
    }
    return false;
  }

 private:
  Wakeup* const wakeup_;
  std::vector<pollfd> sockets_;
  std::vector<std::atomic<bool>*> flags_;
  bool expects_more_ = false;
};

}  // namespace mixcomm
