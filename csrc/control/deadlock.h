#pragma once

#include <atomic>
#include <deque>
#include <optional>

#include "control/mesh.h"
#include "control/waits.h"

namespace mixcomm {

class Group;

// Whether the embedding language runs more than one thread. It may block for long.
inline bool (*program_has_threads)() = [] { return false; };

// Finds out that a closing rank waits for a peer that in turn, through any communicators, waits
// for it. Neither would get any further before the timeout.
//
// This is edge chasing. The closing rank sends a probe to those that it waits for. A rank that has
// not made the awaited call, and whose thread is blocked, passes the probe to those that it waits
// for itself. A probe that comes back has gone round a cycle.
//
// In a program with threads, another may yet make the call. Such a rank passes on only the probes
// of a wait that is overdue.
class DeadlockDetector {
 public:
  explicit DeadlockDetector(Group& group) : group_(group) {}

  // The program has begun to close the group.
  void enable() { enabled_ = true; }

  // The rest is for the control thread.
  void tick(Seconds elapsed);
  void on_frame(const Frame& frame);
  void relay(pthread_t blocked, uint64_t token);

 private:
  struct Probe {
    uint64_t token;
    uint32_t number;       // of the awaited collective
    uint32_t is_transfer;  // else
  };

  std::vector<int> awaited(const Wait& wait) const;
  void send(const Wait& wait, uint64_t token);

  Group& group_;
  std::atomic<bool> enabled_ = false;
  std::deque<uint64_t> relayed_;

  uint64_t wait_id_ = 0;
  Seconds waited_{}, since_probe_{};
  std::optional<uint64_t> token_;  // of this rank's probe, until it is back
  int cycles_ = 0;
};

}  // namespace mixcomm
