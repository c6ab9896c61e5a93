#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "control/mesh.h"
#include "core/backend_id.h"

namespace mixcomm {

class Group;

// Counts the messages between this rank and each peer, on all backends together. A sender asks
// for the receiver's counts to learn whether it is too far ahead, or has sent in vain.
class FlowControl {
 public:
  // The most eager data that a peer may have to hold for us, unmatched.
  static constexpr uint64_t kCredit = 8 << 20;
  // What it takes to hold a message, beside its data.
  static constexpr uint64_t kOverhead = 256;

  // How far this rank's calls on one backend reach.
  struct Calls {
    std::optional<uint32_t> last_collective;
    std::map<int, uint64_t> sent;  // by peer, as of the last send to it
  };

  explicit FlowControl(Group& group);

  // `cost` is the credit that the message uses, and the same at both ends. Returns whether it may
  // be sent eagerly, which near the limit takes a round trip to find out.
  bool count_send(int peer, uint64_t cost);
  void count_receive(int peer, uint64_t cost);
  uint64_t sent(int peer) const { return peers_[peer].sent; }
  uint64_t received(int peer) const { return peers_[peer].received; }

  // For a closing rank: waits briefly for its messages to be matched, and raises if a peer has
  // closed without matching them.
  void await_receipts();
  // A library does not say whether its peer is through with a call, so a closing rank asks. That
  // goes for sends on the host, and for all calls on a GPU. A collective's `peer` is negative.
  void set_pending(int peer, BackendId backend, int tag, bool pending);
  bool has_call_pending(int peer, BackendId backend, int tag);
  // Waits until the peers have made their side of `calls`, and ended all that is on `backend`.
  void await_peers(BackendId backend, const Calls& calls);

  void on_frame(int from, const Frame& frame);

  std::atomic<size_t> pending_transfers = 0;

 private:
  struct Query {
    uint64_t number;
    uint64_t subject;  // a backend and a tag
  };
  struct Receipt {
    uint64_t query, messages, cost, collectives;
    uint64_t is_pending;  // on the query's subject
  };
  struct Peer {
    std::atomic<uint64_t> sent = 0, sent_cost = 0, received = 0, received_cost = 0;
    std::atomic<uint64_t> queries = 0;
    // From its latest receipt.
    std::atomic<uint64_t> answered = 0, matched = 0, matched_cost = 0;
    std::atomic<uint32_t> collectives = 0;
    std::atomic<bool> is_pending = false;
    std::atomic<Clock::time_point> refused_at = {};

    bool has_credit() const { return sent_cost - matched_cost <= kCredit; }
    bool owes_receipt() const { return answered < queries; }
  };

  void query(int peer, uint64_t subject = 0);
  void await_receipt(int peer);

  Group& group_;
  const Clock::time_point created_ = Clock::now();
  std::vector<Peer> peers_;
  std::mutex mutex_;
  std::multiset<std::pair<int, uint64_t>> pending_;
};

}  // namespace mixcomm
