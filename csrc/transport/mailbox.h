#pragma once

#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "control/group.h"
#include "core/buffer.h"
#include "transport/pipe.h"

namespace mixcomm {

// One send or receive.
struct Transfer {
  enum class State : uint8_t { Pending, Done, Abandoned };
  static constexpr int kAnyPeer = -1;

  bool sending;
  int peer;  // a receive from any peer gets its sender here when it is matched
  int tag;
  Buffer buffer;
  Flat flat;
  size_t moved = 0;
  uint32_t offer = 0;
  State state = State::Pending;
};

// Matches this rank's sends and receives with its peers', and moves their data through pipes.
// Messages from one sender with one tag arrive in order. A long message stays with its sender
// until it is matched, so memory does not grow with it. Not thread-safe, and never blocks.
class Mailbox {
 public:
  static size_t bytes_for(int ranks);
  Mailbox(std::byte* memory, Group& group);

  // The transfer must stay where it is while it is pending.
  void post(Transfer& transfer);
  // Returns whether anything moved.
  bool progress();
  // Rung whenever `progress` may have something to do.
  Doorbell& bell() const { return bells_[group_.rank()].bell; }

  size_t pending() const { return pending_; }
  bool idle() const { return pending_ == 0; }
  bool is_matched(const Transfer& transfer) const;
  // Whether every peer that still receives has matched all that was sent to it.
  bool all_sends_matched() const;
  void abandon_unmatched_receives();
  void abandon_all();

 private:
  struct Bell {
    alignas(kApart) Doorbell bell;
  };
  struct Route {
    Pipe out, in;
    uint32_t messages_sent = 0;
    // The stages of a send, and of a long receive.
    std::deque<Transfer*> unannounced = {}, offered = {}, streaming = {};
    std::deque<Transfer*> unaccepted = {}, filling = {};
  };
  // A message that came before its receive.
  struct Early {
    int peer;
    Envelope envelope;
    std::vector<std::byte> payload;
  };

  bool write(int peer);
  bool read(int peer);
  void take_message(int peer, const Envelope& envelope);
  bool match(Transfer& receive, int peer, const Envelope& envelope);
  void finish(Transfer& transfer, Transfer::State state = Transfer::State::Done);

  Group& group_;
  Bell* bells_;
  std::vector<Route> routes_;
  std::deque<Transfer*> unmatched_;
  std::list<Early> early_;
  size_t pending_ = 0;
};

}  // namespace mixcomm
