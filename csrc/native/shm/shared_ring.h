#pragma once

#include <list>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/wait.h"
#include "native/shm/ring_buffer.h"

namespace mixcomm {

// How its host's other ranks get a rank's attention.
struct alignas(kApart) Attention {
  Doorbell bell;
  // A peer has a message for which its ring has no room.
  std::atomic<bool> has_full_ring;
};

// The rings to and from one peer, on which each communicator has a *channel*. Thread-safe.
//
// A reader sets aside the other channels' packets that lie ahead of its own. It leaves Data to its
// owner, which has a receive pending and so will come for it soon.
class SharedRing {
 public:
  struct Packet {
    Envelope envelope;
    std::vector<std::byte> payload;
  };
  // What the ring knows of a channel.
  struct Member {
    const uint64_t channel;
    std::list<Packet> unexpected = {};
  };

  SharedRing(RingBuffer ring, Attention& ours, Attention& theirs)
      : ring_(ring), ours_(ours), theirs_(theirs) {}

  void join(Member& member);
  // What comes for the channel from now on is dropped.
  void leave(Member& member);

  bool try_write(const Member& member, const Envelope& envelope, const std::byte* payload);
  std::optional<Envelope> peek(Member& member);
  // Takes the packet that `peek` showed.
  void read(Member& member, const Envelope& envelope, std::byte* payload);
  // Empties the ring.
  void set_all_aside();
  void notify_peer() { theirs_.bell.ring(); }

 private:
  void set_aside(const RingBuffer::Label& next);
  void wake_held_up_readers();

  SpinLock lock_;
  RingBuffer ring_;
  Attention &ours_, &theirs_;
  std::unordered_map<uint64_t, Member*> members_;
  bool was_shared_ = false;  // a channel's packets may outlive it
  bool holds_up_reader_ = false;
};

}  // namespace mixcomm
