#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "core/layout.h"
#include "native/channel.h"
#include "native/match_queues.h"
#include "native/shm/host_heaps.h"

namespace mixcomm {

// Matches this rank's sends and receives with its peers', and moves their data. Messages from one
// sender with one tag arrive in order. Not thread-safe, and never sleeps.
//
// A short message is sent eagerly. A long one, or any once the sender's credit is used up, takes
// the rendezvous protocol: its data stays with the sender until a receive has matched it. The
// receiver then copies it straight from a shared tensor, or else has it streamed.
class MatchingEngine {
 public:
  // After it, the transfer is not touched again.
  using OnEnd = std::function<void(Transfer&, bool succeeded)>;

  // `endpoint` may be null if there is no other host.
  MatchingEngine(Transport& transport, HostHeaps& heaps, Group& group, const Layout& layout,
                 TcpEndpoint* endpoint, OnEnd on_end);

  // The transfer must stay where it is while it is pending.
  void post(Transfer& transfer);
  // Instead of `post`, for an eager message within the host that no other transfer is ahead of. A
  // receive looks for it `spins` times more. Returns false if it has done nothing.
  bool try_at_once(Transfer& transfer, int spins);
  // Returns whether anything moved.
  bool progress();
  // Rung whenever a rank on this host has given `progress` something to do.
  Doorbell& bell() const { return bell_; }
  // What it waits for from other hosts.
  const Poller& sockets() const { return poller_; }

  size_t pending() const { return pending_; }
  bool idle() const { return pending_ == 0; }
  // Tells the peers that this rank has written its last packet.
  void announce_end();
  // For a peer that has left: whether `progress` can already see all that it sent.
  bool has_all_from(int peer) { return routes_[peer].channel->has_delivered_all(); }
  // For one that `post` has thrown on.
  void abandon(Transfer& transfer) { finish(transfer, false); }
  void abandon_unmatched_receives();
  // For good.
  void abandon_all();
  // After `abandon_all`.
  void close();

 private:
  struct Route {
    std::unique_ptr<PacketChannel> channel;
    TcpChannel* sockets = nullptr;  // the same, if it leads to another host
    int local_rank = -1;            // if not
    uint32_t messages_sent = 0;
    // The stages of a send.
    std::deque<Transfer*> unannounced = {};
    std::unordered_map<uint32_t, Transfer*> awaiting_cts = {};
    std::deque<Transfer*> streaming = {};
    Transfer* leaving = nullptr;  // its last packet is still being written
    // The stages of a receive by rendezvous.
    std::deque<Transfer*> owed_cts = {}, filling = {};
    std::deque<Transfer*> taking = {};  // those that were offered
  };

  bool move(int peer);
  bool expects_packets(int peer) const;
  bool flush(Route& route);
  Envelope announcement(Transfer& send, const Route& route) const;
  bool take_offered(Route& route);
  bool write(int peer);
  bool read(int peer);
  void take_message(int peer, const Envelope& envelope);
  template <class ReadPayload>
  void deliver(Transfer& receive, int peer, const Envelope& envelope, ReadPayload read_payload);
  void match(Transfer& receive, int peer, const Envelope& envelope);
  void finish(Transfer& transfer, bool succeeded = true);

  HostHeaps& heaps_;
  Group& group_;
  const OnEnd on_end_;
  Doorbell& bell_;
  Poller poller_;
  std::vector<Route> routes_;
  PostedReceives posted_;
  UnexpectedMessages unexpected_;
  size_t pending_ = 0;
};

}  // namespace mixcomm
