#include "control/membership.h"

#include "control/group.h"
#include "control/heartbeat.h"
#include "control/wire.h"

namespace mixcomm {

Membership::Membership(Group& group) : group_(group), peers_(group.size()) {}

void Membership::announce_closing() {
  if (presence(group_.rank()) != Presence::Here) return;
  group_.failure().tell_peers();
  const Position position = group_.history().position_at(group_.history().next() - 1);
  for (int rank = 0; rank < group_.size(); ++rank) {
    const CloseMessage message{position, group_.flow().sent(rank), group_.flow().received(rank)};
    Frame frame{Frame::Type::Closing, to_wire(message)};
    rank == group_.rank() ? on_frame(rank, frame) : group_.channel().send(rank, std::move(frame));
  }
}

void Membership::announce_left() {
  announce_closing();
  group_.channel().send_to_peers(Frame::Type::Left);
}

void Membership::on_frame(int from, const Frame& frame) {
  Peer& peer = peers_[from];
  std::string_view payload = frame.payload;
  if (frame.type == Frame::Type::Left) {
    peer.presence = Presence::Left;
  } else if (const auto message = take<CloseMessage>(payload);
             message && peer.presence == Presence::Here) {
    peer.close_message = *message;
    peer.presence = Presence::Closing;
    anyone_closing_ = true;
  }
  group_.failure().notify();
}

void Membership::on_disconnect(int rank, LinkEnd end) {
  if (presence(rank) == Presence::Left) return;
  if (end == LinkEnd::Cut || end == LinkEnd::Lost) {
    return fail_link(rank, "the control connection",
                     end == LinkEnd::Cut
                         ? "broke, although both are alive"
                         : "broke, and a new one got no answer, so one of the hosts may be down");
  }
  const std::vector<int> dead = {group_.world_ranks()[rank]};
  group_.fail(
      {Failure::Cause::Died, dead,
       name_ranks(dead) + " died: it was killed, crashed or lost its connection, without closing"});
}

// Both ends may say this at once, so they give the ranks in the same order.
void Membership::fail_link(int rank, const std::string& connection, const std::string& happened) {
  const auto mesh = group_.channel().mesh();
  if (!mesh) return;
  const int me = group_.world_rank(), peer = group_.world_ranks()[rank];
  group_.fail({Failure::Cause::Network,
               {std::min(me, peer), std::max(me, peer)},
               connection + " between " + mesh->locations().name_link(peer) + " " + happened +
                   ": check the network and firewalls between their hosts"});
}

void Membership::watch_heartbeats(Seconds limit, bool required) {
  if (const auto mesh = group_.channel().mesh()) mesh->heartbeat().watch(peers_present(), limit);
  requires_heartbeats_ = required;
}

std::vector<int> Membership::silent_ranks() const {
  const auto mesh = group_.channel().mesh();
  return mesh ? mesh->heartbeat().silent(peers_present()) : std::vector<int>();
}

void Membership::fail_if_silent() {
  if (!requires_heartbeats_ || group_.failed()) return;
  if (const std::vector<int> silent = silent_ranks(); !silent.empty()) {
    ControlMesh& mesh = *group_.channel().mesh();
    std::vector<PeerStatus> peers;
    for (int rank : silent) {
      peers.push_back({.world_rank = rank,
                       .host = mesh.locations().host(rank),
                       .condition = mesh.condition_of_silent(rank)});
    }
    const int me = group_.world_rank();
    group_.fail(explain_silence(peers, name_ranks({me}) + " on " + mesh.locations().host(me)));
  }
}

// As world ranks.
std::vector<int> Membership::peers_present() const {
  std::vector<int> present;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() && presence(rank) != Presence::Left) {
      present.push_back(group_.world_ranks()[rank]);
    }
  }
  return present;
}

std::vector<int> Membership::candidates(const Dependency& dependency) const {
  if (dependency.peer != Dependency::kAnyPeer) return {dependency.peer};
  std::vector<int> ranks;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() || group_.size() == 1) ranks.push_back(rank);
  }
  return ranks;
}

bool Membership::fail_if_peer_lost(const Dependency& dependency,
                                   const std::function<std::string()>& describe) {
  if (!anyone_closing_) return false;
  const std::vector<int> needed = candidates(dependency);
  std::vector<int> lost;
  for (int rank : needed) {
    if (is_lost(dependency, rank)) lost.push_back(group_.world_ranks()[rank]);
  }
  const bool needs_all = dependency.kind == Dependency::Kind::Collective;
  if (lost.empty() || (!needs_all && lost.size() < needed.size())) return false;
  const std::string call =
      needs_all ? "making call " + std::to_string(dependency.number) + ", " + describe()
                : "matching " + describe() + " of " + name_ranks({group_.world_rank()});
  group_.fail({Failure::Cause::Exited, lost,
               name_ranks(lost) + " exited or closed the communicator without " + call});
  return true;
}

bool Membership::is_lost(const Dependency& dependency, int rank) const {
  const Presence state = presence(rank);
  if (state == Presence::Here) return false;
  const CloseMessage& last = close_message(rank);
  switch (dependency.kind) {
    case Dependency::Kind::Collective:
      return !last.position.has_entered(dependency.number);
    case Dependency::Kind::Send:
      return last.received < group_.flow().sent(rank);
    case Dependency::Kind::Receive:
      if (last.sent < group_.flow().received(rank) + !dependency.counted) return true;
      // It has sent more, but perhaps with other tags.
      return !dependency.counted && state == Presence::Left && dependency.is_drained(rank);
  }
  return false;
}

}  // namespace mixcomm
