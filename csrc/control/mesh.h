#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "core/failure.h"
#include "core/fork.h"
#include "core/wait.h"

namespace mixcomm {

// A message from one rank's control thread to another's.
struct Frame {
  enum class Type : uint8_t { Note, Notice, Failure, Question, Answer, Place, Closing, Left };

  Type type;
  std::string payload;
  Descriptor attachment = {};  // crosses Unix sockets only
};

class ClockSync;

// One socket to every other rank of the job, apart from all backends, and a thread that serves
// them whatever the program is doing. All communicators of one `init` share it.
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

   protected:
    ~Listener() = default;
  };

  static constexpr size_t kMaxPayload = 16 << 20;

  // Owns the connected `sockets`, which are indexed by world rank and -1 for this rank.
  explicit ControlMesh(const std::vector<int>& sockets);
  ~ControlMesh();

  // The thread starts with the first listener. Frames for a group without one are dropped.
  void attach(uint64_t group, Listener& listener);
  void detach(uint64_t group);

  // Never blocks.
  void send(int peer, uint64_t group, Frame frame);
  // Makes the next tick come now.
  void hurry();
  // For a listener: whether any communicator of this rank waits for a peer.
  bool anyone_waits() const;
  // For a listener that is about to end the process.
  void fail_all(const Failure& failure);
  ClockSync& clock_sync() { return *clock_sync_; }

 private:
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

  void serve();
  void poll_peers(Seconds limit);
  void flush(Peer& to);
  bool receive(Peer& to);
  bool deliver(int peer);
  void disconnect(int peer);
  void shut_down();

  std::vector<Peer> peers_;
  Descriptor wakeup_;
  std::mutex peers_mutex_;  // guards the sockets and outboxes; taken last
  std::map<uint64_t, Listener*> listeners_;
  std::vector<int> disconnected_;
  std::mutex listeners_mutex_;  // held during every call of a listener
  std::unique_ptr<ClockSync> clock_sync_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace mixcomm
