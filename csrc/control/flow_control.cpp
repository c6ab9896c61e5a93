#include "control/flow_control.h"

#include "control/group.h"
#include "control/wire.h"

namespace mixcomm {
namespace {

// Asking this often keeps a sender from ever waiting for a receiver that keeps up.
constexpr uint64_t kQueryEvery = FlowControl::kCredit / 4;
// A peer that had no room is taken to have none for this long, which spares a round trip a send.
constexpr Seconds kRefusalTime{0.01};
// The longest wait for a receipt. Eager messages outlive a sender that stops waiting.
constexpr Seconds kReceiptTime{1};
constexpr Seconds kAskAgainAfter{0.005};

uint64_t subject_of(BackendId backend, int tag) {
  return static_cast<uint64_t>(backend) << 32 | static_cast<uint32_t>(tag);
}

}  // namespace

FlowControl::FlowControl(Group& group) : group_(group), peers_(group.size()) {}

bool FlowControl::count_send(int rank, uint64_t cost) {
  Peer& peer = peers_[rank];
  ++peer.sent;
  const uint64_t before = peer.sent_cost.fetch_add(cost);
  if (peer.has_credit()) {
    if (before / kQueryEvery != (before + cost) / kQueryEvery) query(rank);
    return true;
  }
  if (Clock::now() - peer.refused_at.load() < kRefusalTime) return false;
  // A peer that let the last query time out is stopped, or gone.
  const bool is_silent = peer.owes_receipt() && peer.refused_at.load() != Clock::time_point();
  if (!is_silent) {
    query(rank);
    await_receipt(rank);
  }
  const bool granted = peer.has_credit();
  peer.refused_at = granted ? Clock::time_point() : Clock::now();
  return granted;
}

void FlowControl::count_receive(int rank, uint64_t cost) {
  peers_[rank].received_cost += cost;
  ++peers_[rank].received;
}

void FlowControl::await_receipts() {
  // Groups that are closed one after another share one wait.
  static std::atomic<Clock::time_point> gave_up_at;
  const Clock::time_point last = gave_up_at;
  const bool has_waited = created_ < last && Clock::now() - last < kReceiptTime;
  const Deadline deadline(has_waited ? Seconds() : kReceiptTime);
  const auto is_settled = [&](int rank) {
    return peers_[rank].matched == peers_[rank].sent || group_.presence(rank) != Presence::Here;
  };
  for (int rank = 0; rank < group_.size(); ++rank) {
    while (!is_settled(rank) && !group_.failed() && !deadline.passed()) {
      if (!peers_[rank].owes_receipt()) query(rank);
      group_.failure().await([&] { return is_settled(rank); }, kAskAgainAfter);
      check_signals();
    }
  }
  if (!has_waited && deadline.passed()) gave_up_at = Clock::now();
  for (int rank = 0; rank < group_.size() && !group_.failed(); ++rank) {
    const Dependency sends{Dependency::Kind::Send, rank};
    if (group_.membership().fail_if_peer_lost(sends, [] { return "a send"; })) group_.raise();
  }
}

void FlowControl::set_pending(int peer, BackendId backend, int tag, bool pending) {
  const std::pair key(peer, subject_of(backend, tag));
  std::lock_guard lock(mutex_);
  pending ? pending_.insert(key) : pending_.erase(pending_.find(key));
}

bool FlowControl::has_call_pending(int peer, BackendId backend, int tag) {
  query(peer, subject_of(backend, tag));
  await_receipt(peer);
  return !peers_[peer].owes_receipt() && peers_[peer].is_pending;
}

void FlowControl::await_peers(BackendId backend, const Calls& calls) {
  const auto is_behind = [&](int rank) {
    const Peer& peer = peers_[rank];
    const auto sent = calls.sent.find(rank);
    if (!calls.last_collective && sent == calls.sent.end()) return false;
    if (rank == group_.rank() || group_.presence(rank) == Presence::Left) return false;
    if (has_call_pending(rank, backend, 0) || peer.owes_receipt()) return true;
    if (group_.presence(rank) == Presence::Closing) return false;
    return (calls.last_collective && !precedes(*calls.last_collective, peer.collectives)) ||
           (sent != calls.sent.end() && peer.matched < sent->second);
  };
  for (int rank = 0; rank < group_.size(); ++rank) {
    std::optional<Waits::Watch> watch;
    while (!group_.failed() && is_behind(rank)) {
      const std::string what = "close() on " + backend_info(backend).name;
      if (!watch) watch.emplace(group_.waits(), StalledTransfer{what, {rank}}, true);
      group_.failure().await([] { return false; }, kAskAgainAfter);
      check_signals();
    }
    // A rank that has died may well have finished first.
    if (watch && group_.failed() && !group_.failure().cause().is_peer_lost()) {
      group_.failure().mark_affected();
    }
  }
}

void FlowControl::on_frame(int from, const Frame& frame) {
  Peer& peer = peers_[from];
  std::string_view payload = frame.payload;
  if (frame.type == Frame::Type::CountQuery) {
    const Query query = take<Query>(payload).value_or(Query{});
    // One that is still being launched is not yet pending, so it does not count as made.
    const uint32_t collectives = group_.history().next() - group_.waits().collective().has_value();
    std::unique_lock lock(mutex_);
    const bool is_pending = pending_.contains({from, query.subject}) ||
                            pending_.contains({Dependency::kAnyPeer, query.subject});
    const Receipt receipt{query.number, peer.received, peer.received_cost, collectives, is_pending};
    lock.unlock();
    Frame answer{Frame::Type::Receipt, to_wire(receipt)};
    from == group_.rank() ? on_frame(from, answer) : group_.channel().send(from, std::move(answer));
  } else if (const auto receipt = take<Receipt>(payload)) {
    peer.matched = receipt->messages;
    peer.matched_cost = receipt->cost;
    peer.collectives = receipt->collectives;
    peer.is_pending = receipt->is_pending;
    // Two threads' queries may overtake each other.
    peer.answered = std::max(peer.answered.load(), receipt->query);
    group_.failure().notify();
  }
}

void FlowControl::query(int rank, uint64_t subject) {
  Frame frame{Frame::Type::CountQuery, to_wire(Query{++peers_[rank].queries, subject})};
  rank == group_.rank() ? on_frame(rank, frame) : group_.channel().send(rank, std::move(frame));
}

void FlowControl::await_receipt(int rank) {
  group_.failure().await(
      [&] { return !peers_[rank].owes_receipt() || group_.presence(rank) == Presence::Left; },
      kReceiptTime);
}

}  // namespace mixcomm
