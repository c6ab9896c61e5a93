#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <set>
#include <utility>
#include <vector>

#include "control/channel.h"
#include "control/waits.h"
#include "core/worker_pool.h"

namespace mixcomm {

// While all workers are blocked on other groups, a group's asynchronous calls wait for one. That
// could deadlock if a peer needed them first. So the peers are told, and one that is in a
// collective of this group answers, which gets the calls a worker after all.
class DeferredCalls {
 public:
  DeferredCalls(ControlChannel& channel, const Waits& waits) : channel_(channel), waits_(waits) {}

  void add(std::weak_ptr<Job> job) {
    std::lock_guard lock(mutex_);
    jobs_.insert(std::move(job));
    channel_.send_to_peers(Frame::Type::Deferred);
  }

  void expedite_peers_if_waiting() {
    if (!any_peer_.load(std::memory_order_relaxed) || !waits_.collective()) return;
    std::lock_guard lock(mutex_);
    any_peer_ = false;
    for (int peer : std::exchange(peers_, {})) channel_.send(peer, {Frame::Type::Expedite, {}});
  }

  void on_frame(int from, const Frame& frame) {
    std::lock_guard lock(mutex_);
    if (frame.type == Frame::Type::Deferred) {
      peers_.insert(from);
      any_peer_ = true;
      return;
    }
    for (const std::weak_ptr<Job>& deferred : std::exchange(jobs_, {})) {
      if (const auto job = deferred.lock()) WorkerPool::instance().expedite(job);
    }
  }

 private:
  ControlChannel& channel_;
  const Waits& waits_;
  std::mutex mutex_;
  std::set<std::weak_ptr<Job>, std::owner_less<>> jobs_;
  std::set<int> peers_;  // those with deferred calls
  std::atomic<bool> any_peer_ = false;
};

}  // namespace mixcomm
