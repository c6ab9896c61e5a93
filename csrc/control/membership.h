#pragma once

#include <atomic>
#include <functional>
#include <string>
#include <vector>

#include "control/history.h"
#include "control/mesh.h"

namespace mixcomm {

class Group;

enum class Presence : uint8_t { Here, Closing, Left };

// What a rank tells each peer when it will make no more calls.
struct CloseMessage {
  Position position;
  uint64_t sent = 0, received = 0;  // messages to and from that peer, on all backends
};

// What a call in flight needs of its peers.
struct Dependency {
  enum class Kind : uint8_t { Collective, Send, Receive };
  static constexpr int kAnyPeer = -1;

  Kind kind;
  int peer = kAnyPeer;
  uint32_t number = 0;   // of a collective
  bool counted = false;  // whether FlowControl has counted this receive
  // Whether all that a peer sent before it left has been compared with this receive.
  std::function<bool(int peer)> is_drained = nullptr;
};

// Which ranks are still in a group, and which calls can no longer end because some are not.
class Membership {
 public:
  explicit Membership(Group& group);

  Presence presence(int rank) const { return peers_[rank].presence.load(); }
  bool anyone_closing() const { return anyone_closing_.load(std::memory_order_relaxed); }
  // For a rank that is not `Here`.
  const CloseMessage& close_message(int rank) const { return peers_[rank].close_message; }

  // Tells the peers that no more collectives, sends or receives will come from this rank.
  void announce_closing();
  // Tells them that nothing more will come at all.
  void announce_left();
  void on_frame(int from, const Frame& frame);
  void on_disconnect(int rank, LinkEnd end);
  // Blames the network for what `happened` to a `connection` with `rank`, and names both ends.
  void fail_link(int rank, const std::string& connection, const std::string& happened);

  // Pings the peers from now on. If they are `required` to answer, silence fails the group.
  void watch_heartbeats(Seconds limit, bool required);
  // The world ranks that have not answered for nearly that limit.
  std::vector<int> silent_ranks() const;
  void fail_if_silent();

  // The ranks, any one or all of which could satisfy `dependency`.
  std::vector<int> candidates(const Dependency& dependency) const;
  // The one rule for a lost peer: the group fails if a rank has closed without making the call
  // that `dependency` needs. `describe` names this rank's call. Returns whether it is so.
  bool fail_if_peer_lost(const Dependency& dependency,
                         const std::function<std::string()>& describe);

 private:
  struct Peer {
    std::atomic<Presence> presence = Presence::Here;
    CloseMessage close_message;
  };

  bool is_lost(const Dependency& dependency, int rank) const;
  std::vector<int> peers_present() const;

  Group& group_;
  std::vector<Peer> peers_;
  std::atomic<bool> anyone_closing_ = false, requires_heartbeats_ = false;
};

}  // namespace mixcomm
