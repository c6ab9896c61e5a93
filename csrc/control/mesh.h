#pragma once

#include <poll.h>
#include <pthread.h>

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "control/condition.h"
#include "control/locations.h"
#include "core/failure.h"
#include "core/fork.h"
#include "core/wait.h"

namespace mixcomm {

// A message from one rank's control thread to another's.
struct Frame {
  enum class Type : uint8_t {
    Message,  // see Messenger
    KeyValue,
    Failure,   // see FailureState and ExitWatch
    Question,  // see Watchdog, ClockSync, Heartbeat and ExitWatch
    Answer,
    CallSite,
    Survey,
    Probe,     // see DeadlockDetector
    Deferred,  // see DeferredCalls
    Expedite,
    CountQuery,  // see FlowControl
    Receipt,
    Vote,  // see Vote
    Dismissal,
    Closing,  // see Membership
    Left,
  };

  Type type;
  std::string payload;
  Descriptor attachment = {};  // crosses Unix sockets only
};

// What the end of a link says of the peer.
enum class LinkEnd : uint8_t {
  Closed,  // it has died or left, and all that it sent has arrived
  Gone,    // it has probably died, but may have gone on without this rank before
  Cut,     // it lives, so the network did this
  Lost,    // it cannot be reached
};

class BrokenLinks;
class ClockSync;
class ExitWatch;
class Heartbeat;
class Survey;

// One socket to every other rank of the job, apart from all backends. All communicators of one
// `init` share it. The process's control thread serves every mesh, whatever the program is doing.
class ControlMesh {
 public:
  // Called on the control thread, with world ranks.
  class Listener {
   public:
    virtual void on_frame(int peer, Frame frame) = 0;
    virtual void on_disconnect(int peer, LinkEnd end) = 0;
    virtual void on_tick(Seconds elapsed) = 0;
    virtual bool is_waiting() const { return false; }
    virtual void fail(Failure) {}
    virtual void relay_probe(pthread_t /*blocked*/, uint64_t /*token*/) {}

   protected:
    ~Listener() = default;
  };

  static constexpr size_t kMaxPayload = 16 << 20;
  static constexpr Seconds kTick{0.1};
  static constexpr char kThreadName[] = "mixcomm-control";

  // Owns the connected `sockets`, which are indexed by world rank and -1 for this rank. A rank that
  // joins a running job has -1 for all before it too.
  explicit ControlMesh(const std::vector<int>& sockets);
  ~ControlMesh();

  // Owns `socket`, which leads to a rank that has had none.
  void add_peer(int peer, int socket);
  // Owns `socket`, and hangs up on its callers. A peer that finds it closed knows of our death.
  void hold_listener(int socket);
  // The lowest world rank that this one is linked with, or its own if that is lower.
  int lowest_rank();
  int rank() const { return rank_; }
  // For a listener: one more than the highest world rank.
  int size() const { return static_cast<int>(peers_.size()); }
  // The world ranks on this host that this one is linked with, in order.
  std::vector<int> local_peers();
  // For one of those that has died: the link closes, once all that has come over it is delivered.
  void end_local_link(int peer);
  // News of a death may come from another rank before the dead one's link has ended here.
  void note_death(int peer);
  // For a listener: tells all of them that a link has ended.
  void report_end(int peer, LinkEnd end);
  // What this rank can tell of a peer that has left a question unanswered for a while.
  Condition condition_of_silent(int peer);

  // The group that `shrink` makes of `group`.
  static uint64_t successor_of(uint64_t group) { return group + 1; }
  // Frames for a group without a listener are dropped, unless they are failures or the group is
  // the successor of one that has a listener.
  void attach(uint64_t group, Listener& listener);
  void detach(uint64_t group);

  // Never blocks. False if there is no link.
  bool send(int peer, uint64_t group, Frame frame);
  // Whether the peer has left so much unread that routine questions should wait.
  bool is_backed_up(int peer);
  // Makes the next tick come now.
  static void tick_now();
  // For a listener: whether any communicator of this rank waits for a peer.
  bool anyone_waits() const;
  // For a listener that is about to end the process.
  void fail_all(const Failure& failure);
  // For a listener: tells those of all meshes.
  static void relay_probe(pthread_t blocked, uint64_t token);
  ClockSync& clock_sync() { return *clock_sync_; }
  Heartbeat& heartbeat() { return *heartbeat_; }
  Survey& survey() { return *survey_; }
  Locations& locations() { return locations_; }

 private:
  class Thread;
  struct Outgoing {
    std::string bytes;
    Descriptor attachment;
  };
  struct Peer {
    explicit Peer(int fd = -1);
    Descriptor socket;
    bool is_local;
    std::deque<Outgoing> outbox;
    std::string inbox;
    std::deque<Descriptor> attachments;
    int error = 0;  // a socket reports it only once
  };

  void add_sockets(std::vector<pollfd>& watched);
  const pollfd* serve_sockets(const pollfd* watched);
  void flush(Peer& remote);
  bool receive(Peer& remote);
  bool deliver(int peer);
  void hold(uint64_t group, int peer, Frame frame);
  bool is_successor(uint64_t group) const { return listeners_.contains(group - 1); }
  void disconnect(int peer);
  void shut_down();

  struct EarlyFrame {
    uint64_t group;
    int peer;
    Frame frame;
  };

  const int rank_;
  Locations locations_{rank_};
  std::vector<Peer> peers_;
  std::mutex peers_mutex_;  // guards the sockets and outboxes; taken last
  std::unique_ptr<ClockSync> clock_sync_;
  std::unique_ptr<Heartbeat> heartbeat_;
  std::unique_ptr<ExitWatch> exit_watch_;
  std::unique_ptr<BrokenLinks> broken_links_;
  std::unique_ptr<Survey> survey_;

  // The control thread's mutex guards these, and is held during every call of a listener.
  std::map<uint64_t, Listener*> listeners_;
  std::vector<std::pair<int, LinkEnd>> disconnected_;
  std::deque<EarlyFrame> early_frames_;
};

}  // namespace mixcomm
