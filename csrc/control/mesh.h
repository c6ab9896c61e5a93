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

#include "core/failure.h"
#include "core/fork.h"
#include "core/wait.h"

namespace mixcomm {

// A message from one rank's control thread to another's.
struct Frame {
  enum class Type : uint8_t {
    Message,  // see Messenger
    KeyValue,
    Failure,   // see FailureState
    Question,  // see Watchdog, and ClockSync
    Answer,
    CallSite,
    Probe,     // see DeadlockDetector
    Deferred,  // see DeferredCalls
    Expedite,
    CountQuery,  // see FlowControl
    Receipt,
    Closing,  // see Membership
    Left,
  };

  Type type;
  std::string payload;
  Descriptor attachment = {};  // crosses Unix sockets only
};

class ClockSync;

// One socket to every other rank of the job, apart from all backends. All communicators of one
// `init` share it. The process's control thread serves every mesh, whatever the program is doing.
class ControlMesh {
 public:
  // Called on the control thread, with world ranks.
  class Listener {
   public:
    virtual void on_frame(int peer, Frame frame) = 0;
    virtual void on_disconnect(int peer) = 0;
    virtual void on_tick(Seconds elapsed) = 0;
    virtual bool is_waiting() const { return false; }
    virtual void fail(Failure) {}
    virtual void relay_probe(pthread_t /*blocked*/, uint64_t /*token*/) {}

   protected:
    ~Listener() = default;
  };

  static constexpr size_t kMaxPayload = 16 << 20;

  // Owns the connected `sockets`, which are indexed by world rank and -1 for this rank.
  explicit ControlMesh(const std::vector<int>& sockets);
  ~ControlMesh();

  // Frames for a group without a listener are dropped, except for a failure.
  void attach(uint64_t group, Listener& listener);
  void detach(uint64_t group);

  // Never blocks.
  void send(int peer, uint64_t group, Frame frame);
  // Makes the next tick come now.
  static void tick_now();
  // For a listener: whether any communicator of this rank waits for a peer.
  bool anyone_waits() const;
  // For a listener that is about to end the process.
  void fail_all(const Failure& failure);
  // For a listener: tells those of all meshes.
  static void relay_probe(pthread_t blocked, uint64_t token);
  ClockSync& clock_sync() { return *clock_sync_; }

 private:
  class Thread;
  struct Outgoing {
    std::string bytes;
    Descriptor attachment;
  };
  struct Peer {
    Descriptor socket;
    std::deque<Outgoing> outbox;
    std::string inbox;
    std::deque<Descriptor> attachments;
  };

  void add_sockets(std::vector<pollfd>& watched);
  void serve_sockets(const pollfd* watched);
  void flush(Peer& remote);
  bool receive(Peer& remote);
  bool deliver(int peer);
  void disconnect(int peer);
  void shut_down();

  struct EarlyFailure {
    uint64_t group;
    int peer;
    std::string payload;
  };

  std::vector<Peer> peers_;
  std::mutex peers_mutex_;  // guards the sockets and outboxes; taken last
  std::unique_ptr<ClockSync> clock_sync_;

  // The control thread's mutex guards these, and is held during every call of a listener.
  std::map<uint64_t, Listener*> listeners_;
  std::vector<int> disconnected_;
  std::deque<EarlyFailure> early_failures_;
};

}  // namespace mixcomm
