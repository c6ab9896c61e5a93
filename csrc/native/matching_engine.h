#pragma once

#include <deque>
#include <list>
#include <memory>
#include <vector>

#include "control/group.h"
#include "core/buffer.h"
#include "core/layout.h"
#include "native/channel.h"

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
  std::optional<CallRecorder::Entry> entry = {};
};

// Matches this rank's sends and receives with its peers', and moves their data.
// Messages from one sender with one tag arrive in order. A long message stays with its sender
// until it is matched, so memory does not grow with it. Not thread-safe, and never blocks.
class MatchingEngine {
 public:
  static size_t bytes_for(int ranks);
  // `memory` is this host's. `connector` may be null if there is no other host.
  MatchingEngine(std::byte* memory, Group& group, const Layout& layout, TcpConnector* connector);

  // The transfer must stay where it is while it is pending.
  void post(Transfer& transfer);
  // Returns whether anything moved.
  bool progress();
  // Rung whenever a rank on this host has given `progress` something to do.
  Doorbell& bell() const { return bell_; }
  // What it waits for from other hosts.
  const Poller& sockets() const { return poller_; }

  size_t pending() const { return pending_; }
  bool idle() const { return pending_ == 0; }
  bool is_matched(const Transfer& transfer) const;
  // Whether all that was sent has been matched, or on other hosts delivered, or never will be.
  bool all_sends_settled() const;
  // The peers on this host that are closing, and have not taken all that was sent to them.
  std::vector<int> left_with_sends_unmatched() const;
  // For a peer that has left: whether `progress` can already see all that it sent.
  bool has_heard_all_of(int peer);
  void abandon_unmatched_receives();
  void abandon_all();
  // After `abandon_all`.
  void close() { routes_.clear(); }

 private:
  struct Bell {
    alignas(kApart) Doorbell bell;
  };
  struct Route {
    std::unique_ptr<Channel> channel;
    TcpChannel* sockets = nullptr;  // the same, if it leads to another host
    uint32_t messages_sent = 0;
    Transfer* leaving = nullptr;  // a send whose last packet is still being written
    // The stages of a send, and of a long receive.
    std::deque<Transfer*> unannounced = {}, offered = {}, streaming = {};
    std::deque<Transfer*> unaccepted = {}, filling = {};
  };
  // A message that came before its receive.
  struct Unexpected {
    int peer;
    Envelope envelope;
    std::vector<std::byte> payload;
  };

  bool move(int peer);
  bool expects_packets(int peer) const;
  bool flush(Route& route);
  bool write(int peer);
  bool read(int peer);
  void take_message(int peer, const Envelope& envelope);
  bool match(Transfer& receive, int peer, const Envelope& envelope);
  void finish(Transfer& transfer, Transfer::State state = Transfer::State::Done);

  Group& group_;
  Doorbell& bell_;
  Poller poller_;
  std::vector<Route> routes_;
  std::deque<Transfer*> unmatched_;
  std::list<Unexpected> unexpected_;
  size_t pending_ = 0;
};

}  // namespace mixcomm
