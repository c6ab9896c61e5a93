#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/channel.h"
#include "control/clock_sync.h"
#include "control/deadlock.h"
#include "control/deferred_calls.h"
#include "control/failure_state.h"
#include "control/flow_control.h"
#include "control/history.h"
#include "control/membership.h"
#include "control/messenger.h"
#include "control/vote.h"
#include "control/waits.h"
#include "control/watchdog.h"
#include "tracing/recorder.h"

namespace mixcomm {

// One communicator's control plane. Each of its parts has one job; this class holds them together,
// and hands each its frames. Ranks are numbered within the group, unless called world ranks.
class Group final : public std::enable_shared_from_this<Group>, ControlMesh::Listener {
 public:
  // Every rank must have made its Group before any of them uses it. The process's first one
  // starts all of mixcomm's threads.
  Group(std::shared_ptr<ControlMesh> mesh, uint64_t id, std::vector<int> world_ranks, int rank,
        Seconds timeout, const Group* parent = nullptr);
  ~Group();
  std::shared_ptr<Group> make_child(uint64_t id, std::vector<int> world_ranks, int rank,
                                    std::optional<Seconds> timeout) const;
  // The group that replaces this one. Peers may use theirs before this rank has made it.
  std::shared_ptr<Group> make_successor(std::vector<int> world_ranks, int rank) const;

  ControlChannel& channel() { return channel_; }
  CallHistory& history() { return history_; }
  CallRecorder& recorder() { return recorder_; }
  FailureState& failure() { return failure_; }
  Membership& membership() { return membership_; }
  Messenger& messenger() { return messenger_; }
  FlowControl& flow() { return flow_; }
  Waits& waits() { return waits_; }
  DeferredCalls& deferred_calls() { return deferred_calls_; }
  Watchdog& watchdog() { return watchdog_; }
  DeadlockDetector& deadlock_detector() { return deadlock_detector_; }
  Vote& vote(Vote::Subject subject) { return votes_[static_cast<size_t>(subject)]; }

  int rank() const { return channel_.rank(); }
  int size() const { return channel_.size(); }
  int world_rank() const { return world_ranks()[rank()]; }
  const std::vector<int>& world_ranks() const { return channel_.world_ranks(); }
  Presence presence(int rank) const { return membership_.presence(rank); }

  bool failed() const { return failure_.failed(); }
  void fail(Failure failure) override { failure_.fail(std::move(failure)); }
  [[noreturn]] void raise() { failure_.raise(); }
  void check() {
    if (failed()) raise();
  }
  // Blames this rank for something that the program already knows about.
  void abort(const std::string& reason);
  // A backend saw `mine` meet `theirs`. Throws, once the watchdog has named the odd rank.
  [[noreturn]] void raise_mismatch(const Signature& mine, const Signature& theirs);
  // `fail`, once the watchdog has added the ranks' call sites. It runs no signal handler.
  void fail_for_mismatch(const Failure& mismatch);

  bool inherited_by_fork() const { return born_ != fork_generation(); }
  void refuse_forked_child() const {
    if (inherited_by_fork()) refuse("belongs to the parent of this forked process");
  }
  bool is_closed_to_calls() const { return closed_to_calls_.load(std::memory_order_relaxed); }
  // For the thread that issues a call.
  void refuse_if_unusable() {
    refuse_forked_child();
    if (is_closed_to_calls()) refuse("is closed");
    check();
    waits_.note_caller();
  }

  // Numbers a collective, and has it watched until `waits().end_collective()`.
  void enter(Signature& signature);
  // Refuses calls from now on. True the first time.
  bool close_to_calls() { return !closed_to_calls_.exchange(true); }
  // Tells the peers that nothing more will come, and lets go of the mesh.
  void leave();

  void set_logging(bool on);
  // For this communicator and those split from it later.
  void trace_to(std::shared_ptr<Trace> trace);
  std::vector<ClockSync::Reading> clock_readings();

 private:
  void on_frame(int world_rank, Frame frame) override;
  void on_disconnect(int world_rank, LinkEnd end) override;
  void on_tick(Seconds elapsed) override;
  bool is_waiting() const override { return waits_.oldest().has_value(); }
  void relay_probe(pthread_t blocked, uint64_t token) override {
    deadlock_detector_.relay(blocked, token);
  }

  void tell_votes(int from, const Frame& frame);
  [[noreturn]] void refuse(const char* reason) const;
  void fail_if_peer_lost(const Signature& call);

  const unsigned born_ = fork_generation();
  std::atomic<bool> closed_to_calls_ = false;
  ControlChannel channel_;
  CallHistory history_;
  CallRecorder recorder_;
  FailureState failure_{channel_, recorder_};
  Membership membership_{*this};
  Messenger messenger_{*this};
  FlowControl flow_{*this};
  Waits waits_;
  DeferredCalls deferred_calls_{channel_, waits_};
  Watchdog watchdog_;
  DeadlockDetector deadlock_detector_{*this};
  Vote votes_[2]{{channel_, Vote::Subject::Formation}, {channel_, Vote::Subject::Successor}};
};

}  // namespace mixcomm
