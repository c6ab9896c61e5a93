#pragma once

#include <atomic>
#include <mutex>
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
  // A library does not say whether a receive has been matched, so a closing rank asks the sender.
  void set_sending(int peer, BackendId backend, int tag, bool sending);
  bool is_sending_to_us(int peer, BackendId backend, int tag);

  void on_frame(int from, const Frame& frame);

  std::atomic<size_t> pending_transfers = 0;

 private:
  struct Query {
    uint64_t number;
    uint64_t subject;  // a backend and a tag
  };
  struct Receipt {
    uint64_t query, messages, cost;
    uint64_t is_sending;  // on the query's subject
  };
  struct Peer {
    std::atomic<uint64_t> sent = 0, sent_cost = 0, received = 0, received_cost = 0;
    std::atomic<uint64_t> queries = 0;
    // From its latest receipt.
    std::atomic<uint64_t> answered = 0, matched = 0, matched_cost = 0;
    std::atomic<bool> is_sending = false;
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
  std::multiset<std::pair<int, uint64_t>> sending_;
};

}  // namespace mixcomm
