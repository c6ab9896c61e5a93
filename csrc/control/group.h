#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "control/clock_sync.h"
#include "control/history.h"
#include "control/mesh.h"
#include "control/stack_sampler.h"
#include "control/watchdog.h"
#include "core/failure.h"
#include "tracing/recorder.h"

namespace mixcomm {

// The ranks of one communicator: which call we are in, who has left, and the first failure.
// Ranks are numbered within the group, unless they are called world ranks.
class Group final : public std::enable_shared_from_this<Group>, ControlMesh::Listener {
 public:
  enum class Presence : uint8_t { Here, Closing, Left };

  // A short message of set-up, which needs no backend.
  struct Note {
    std::string bytes;
    Descriptor attachment;
  };

  // Puts a send or receive under the watchdog's eye for as long as it lives.
  class TransferWatch {
   public:
    TransferWatch(Group& group, StalledTransfer transfer);
    TransferWatch(const TransferWatch&) = delete;
    ~TransferWatch();

   private:
    Group& group_;
    uint64_t id_;
  };

  // Every rank must have made its Group before any of them uses it.
  Group(std::shared_ptr<ControlMesh> mesh, uint64_t id, std::vector<int> world_ranks, int rank,
        Seconds timeout, const Group* parent = nullptr);
  ~Group();
  std::shared_ptr<Group> make_child(uint64_t id, std::vector<int> world_ranks, int rank,
                                    std::optional<Seconds> timeout) const;

  int rank() const { return rank_; }
  int size() const { return static_cast<int>(world_ranks_.size()); }
  int world_rank() const { return world_ranks_[rank_]; }
  const std::vector<int>& world_ranks() const { return world_ranks_; }

  bool inherited_by_fork() const { return born_ != fork_generation(); }
  void refuse_forked_child() const {
    if (inherited_by_fork()) refuse("belongs to the parent of this forked process");
  }
  // For the thread that issues a call.
  void refuse_if_unusable() {
    refuse_forked_child();
    if (closed_to_calls_.load(std::memory_order_relaxed)) refuse("is closed");
    check();
    note_caller();
  }
  // A diagnosis gives the file and line of the thread that last issued or awaited a call.
  void note_caller() { caller_.store(pthread_self(), std::memory_order_relaxed); }

  CallRecorder& recorder() { return recorder_; }
  void set_logging(bool on);
  // For this communicator and those split from it later.
  void trace_to(std::shared_ptr<Trace> trace);
  std::vector<ClockSync::Reading> clock_readings();

  // Collectives, one at a time. `enter` numbers the call; it is watched until `exit`.
  void enter(Signature& signature);
  void watch_last_call() { watched_.store(++waits_, std::memory_order_release); }
  void exit() { watched_.store(0, std::memory_order_release); }
  Signature current_call() const { return history_.last(); }
  // While this is set, a failure of the group cannot be raised, so it ends the process.
  void set_uncancellable(bool uncancellable);
  // Notes belong to the call in progress, and arrive in the order sent.
  void send_note(int to, Note note);
  Note receive_note(int from);
  // Notices go to all ranks, at any time, for libraries that meet through a key-value store.
  void post_notice(const std::string& key, const std::string& value);
  std::optional<std::string> read_notice(const std::string& key, bool wait);

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  // Throws the group's failure, if it has one.
  void check() {
    if (failed()) raise();
  }
  [[noreturn]] void raise();
  // The first failure wins, and is passed on to the peers.
  void fail(Failure failure) override { record(std::move(failure), true); }
  // Blames this rank for something that the program already knows about.
  void abort(const std::string& reason);
  // A backend saw `mine` meet `theirs`. Throws, once the watchdog has named the odd rank.
  [[noreturn]] void raise_mismatch(const Signature& mine, const Signature& theirs);
  // A failure that cost this rank a call, and that the program has not been told of.
  std::optional<Failed> unseen_failure();

  Presence presence(int rank) const { return peers_[rank].presence.load(); }
  // Refuses calls from now on. True the first time.
  bool begin_closing() { return !closed_to_calls_.exchange(true); }
  // Tells the peers that no more collectives or receives will come from this rank.
  void announce_closing();
  // Tells them that nothing more will come at all, and lets go of the channel.
  void leave();

 private:
  friend class Watchdog;

  struct Peer {
    std::atomic<Presence> presence = Presence::Here;
    Position final_position;  // where it stood when it began to close
    std::deque<Frame> notes;
  };

  void on_frame(int world_rank, Frame frame) override;
  void on_disconnect(int world_rank) override;
  void on_tick(Seconds elapsed) override;
  bool is_waiting() const override;

  [[noreturn]] void refuse(const char* reason) const;
  template <class Ready>
  void await_news(Ready ready);
  void end_process_if_stuck(Seconds elapsed);
  void ask(int rank, Question question);
  void answer(int rank, Question question);
  void tell_place();
  void record(Failure failure, bool tell_peers);
  void pass_on_failure();
  void fail_if_peer_left(const Signature& call);
  void send(int to, Frame frame);
  void send_to_peers(Frame::Type type, const std::string& payload);
  std::shared_ptr<ControlMesh> mesh() const;
  int find(int world_rank) const;

  const uint64_t id_;
  const std::vector<int> world_ranks_;
  const int rank_;
  const Seconds timeout_;
  const unsigned born_ = fork_generation();

  CallHistory history_;
  CallRecorder recorder_;
  std::atomic<pthread_t> caller_ = pthread_self();
  uint64_t waits_ = 0;
  std::atomic<uint64_t> watched_ = 0;  // the id of the collective's wait, or 0 between calls
  std::atomic<bool> failed_ = false;
  std::atomic<bool> closed_to_calls_ = false;
  std::atomic<bool> uncancellable_ = false;
  // While the main thread is in an uncancellable call: the count of Ctrl-Cs before it. Else -1.
  std::atomic<int64_t> interrupts_before_ = -1;
  std::atomic<bool> anyone_closing_ = false;
  Doorbell news_;

  mutable std::mutex mutex_;  // guards what follows, down to the watchdog
  std::shared_ptr<ControlMesh> mesh_;
  std::vector<Peer> peers_;
  std::map<std::string, std::string> notices_;
  std::optional<Failed> failure_;
  bool failure_raised_ = false;
  std::optional<uint32_t> disputed_;
  std::map<uint64_t, StalledTransfer> stalled_transfers_;
  uint64_t next_transfer_id_ = uint64_t{1} << 63;  // apart from the collectives' ids

  // The control thread's alone.
  Watchdog watchdog_;
  Seconds stuck_for_{};
  StackSampler sampler_;
  std::vector<int> want_place_;
};

}  // namespace mixcomm
