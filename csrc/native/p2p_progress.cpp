#include "native/p2p_progress.h"

#include <algorithm>

#include "runtime/request.h"

namespace mixcomm {
namespace {

// How long a closing rank stays to read_hello whether its last short messages were the right shape.
// It need not stay for their delivery: they outlive it in shared memory.
constexpr Seconds kVerdictTime{1};

bool is_pending(const Transfer& transfer) { return transfer.state == Transfer::State::Pending; }
bool has_ended(const P2pProgress::Batch& batch) { return std::ranges::none_of(batch, is_pending); }

std::string describe_transfer(const Transfer& transfer) {
  return std::string(transfer.sending ? "send(" : "recv(") +
         describe_elements(transfer.buffer.dtype, transfer.buffer.count) +
         ", tag=" + std::to_string(transfer.tag) + ")";
}

}  // namespace

// Waiting on sockets is as if oversubscribed: the kernel needs a core too, for the network.
P2pProgress::P2pProgress(std::byte* memory, Group& group, const Layout& layout,
                         TcpConnector* connector, bool oversubscribed)
    : group_(group),
      oversubscribed_(oversubscribed || connector),
      matching_(memory, group, layout, connector) {}

P2pProgress::~P2pProgress() { stop(); }

// `wait_until`, on the matching's bell or its sockets. The mutex is not held.
template <class Ready, class BeforeSleep>
void P2pProgress::await(Ready&& ready, BeforeSleep&& before_sleep) {
  struct {
    P2pProgress& p2p;
    bool sleep_unless(Ready& ready, Seconds limit) {
      std::unique_lock lock(p2p.mutex_);
      Poller sockets = p2p.matching_.sockets();
      lock.unlock();
      if (sockets.empty()) return p2p.matching_.bell().sleep_unless(ready, limit);
      sockets.expect_more();  // No call waits for both a socket and the bell.
      return sockets.sleep_unless(ready, limit);
    }
  } sleeper{*this};
  wait_until(ready, sleeper, oversubscribed_, before_sleep);
}

void P2pProgress::post(const std::shared_ptr<Batch>& batch, bool async) {
  std::lock_guard lock(mutex_);
  group_.check();
  // A short send would otherwise end at once, and be lost.
  for (const Transfer& transfer : *batch) {
    if (!transfer.sending || group_.presence(transfer.peer) == Group::Presence::Here) continue;
    blame_departed({transfer.peer}, "the " + describe_transfer(transfer));
    group_.raise();
  }
  in_flight_.push_back(batch);
  try {
    for (Transfer& transfer : *batch) matching_.post(transfer);
  } catch (const Failed&) {
    matching_.abandon_all();
    for (Transfer& transfer : *batch) transfer.state = Transfer::State::Abandoned;
  }
  advance();
  // A thread that sleeps on the bell must now watch sockets too.
  if (!matching_.sockets().empty()) matching_.bell().ring();
  if (!async || matching_.idle()) return;
  if (!thread_.joinable())
    thread_ = start_background_thread("mixcomm-courier", [this] { serve(); });
  changed_.notify_all();
}

bool P2pProgress::is_completed(const Batch& batch) {
  std::lock_guard lock(mutex_);
  if (!has_ended(batch) && !advance()) fail_if_peer_left(batch);
  return has_ended(batch);
}

bool P2pProgress::wait(const Batch& batch, std::optional<Seconds> limit) {
  std::unique_lock lock(mutex_);
  if (!has_ended(batch)) {
    const Deadline deadline(limit);
    std::optional<Group::TransferWatch> watch;
    bool over = false;
    const auto moved_or_over = [&] {
      std::lock_guard inner(mutex_);
      const bool moved = advance();
      over = has_ended(batch) || deadline.passed();
      return moved || over;
    };
    const auto before_sleep = [&] {
      std::lock_guard inner(mutex_);
      fail_if_peer_left(batch);
      if (!watch && !has_ended(batch)) watch.emplace(group_, describe(batch));
    };
    const auto stand_down = [&] {
      lock.lock();
      --waiters_;
      if (stopped_ || !matching_.idle()) changed_.notify_all();
    };

    ++waiters_;
    lock.unlock();
    try {
      while (!over) await(moved_or_over, before_sleep);
    } catch (...) {
      group_.abort("was interrupted in a send or receive");
      stand_down();
      matching_.abandon_all();
      throw;
    }
    stand_down();
  }
  if (std::ranges::count(batch, Transfer::State::Abandoned, &Transfer::state) == 0) {
    return has_ended(batch);
  }
  if (group_.failed()) group_.raise();
  throw Failed({Failure::Kind::Other, {group_.world_rank()}, "the communicator is closed"});
}

bool P2pProgress::is_idle() {
  std::lock_guard lock(mutex_);
  return matching_.idle();
}

void P2pProgress::stop_receiving() {
  std::lock_guard lock(mutex_);
  if (group_.failed()) return matching_.abandon_all();
  while (advance()) {
  }
  matching_.abandon_unmatched_receives();
}

void P2pProgress::flush() {
  std::unique_lock lock(mutex_);
  const auto batches = in_flight_;
  lock.unlock();
  for (const auto& batch : batches) {
    try {
      wait(*batch, std::nullopt);
    } catch (const Failed&) {
      // Either a receive that we gave up, or a failure that the group holds for our caller.
    }
  }
  const Deadline deadline(kVerdictTime);
  wait_until([&] { return matching_.all_sends_settled() || group_.failed() || deadline.passed(); },
             matching_.bell(), oversubscribed_, [] {});
  if (std::vector<int> peers = matching_.left_with_sends_unmatched();
      !peers.empty() && !group_.failed()) {
    blame_departed(std::move(peers), "a send");
    group_.raise();
  }
}

void P2pProgress::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(stopped_, true)) return;
  matching_.abandon_all();
  matching_.close();
  in_flight_.clear();
  matching_.bell().ring();
  changed_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

// Returns whether anything changed. The mutex is held.
bool P2pProgress::advance() {
  if (matching_.idle() && in_flight_.empty()) return false;
  bool changed = false;
  const size_t pending = matching_.pending();
  try {
    changed = matching_.progress() || matching_.pending() != pending;
    // What has arrived is still delivered; only a wait is cut short by a failure.
    if (!changed && group_.failed()) matching_.abandon_all();
  } catch (const std::exception& error) {
    group_.fail({Failure::Kind::Other,
                 {group_.world_rank()},
                 name_ranks({group_.world_rank()}) + " failed: " + error.what()});
    matching_.abandon_all();
  }
  const size_t before = in_flight_.size();
  if (matching_.idle()) in_flight_.clear();
  while (!in_flight_.empty() && has_ended(*in_flight_.front())) in_flight_.pop_front();
  // One receive may stay pending for ever, and must not keep all later batches alive.
  if (changed && in_flight_.size() > 2 * matching_.pending()) {
    in_flight_.remove_if([](const auto& batch) { return has_ended(*batch); });
  }
  changed |= in_flight_.size() != before;
  if (changed && waiters_ > 0) matching_.bell().ring();
  return changed;
}

void P2pProgress::serve() {
  const auto unneeded = [&] { return matching_.idle() || waiters_ > 0; };
  for (std::unique_lock lock(mutex_); !stopped_;) {
    changed_.wait(lock, [&] { return stopped_ || !unneeded(); });
    lock.unlock();
    await(
        [&] {
          std::lock_guard inner(mutex_);
          return unneeded() || advance();
        },
        [] {});
    lock.lock();
  }
}

// Fails the group if a transfer can no longer be matched. The mutex is held.
void P2pProgress::fail_if_peer_left(const Batch& batch) {
  for (const Transfer& transfer : batch) {
    if (!is_pending(transfer)) continue;
    // A closing rank matches nothing more, but it still delivers its sends.
    const auto gone = transfer.sending ? Group::Presence::Closing : Group::Presence::Left;
    std::vector<int> peers = possible_peers(transfer);
    if (std::ranges::any_of(peers, [&](int peer) { return group_.presence(peer) < gone; }))
      continue;
    const auto heard_all = [&](int peer) { return matching_.has_heard_all_of(peer); };
    if (!transfer.sending && !std::ranges::all_of(peers, heard_all)) continue;
    // They wrote their last packets before they said so.
    while (advance()) {
    }
    if (matching_.is_matched(transfer)) continue;
    blame_departed(std::move(peers), "the " + describe_transfer(transfer));
    return matching_.abandon_all();
  }
}

void P2pProgress::blame_departed(std::vector<int> peers, const std::string& what) {
  for (int& peer : peers) peer = group_.world_ranks()[peer];
  group_.fail({Failure::Kind::PeerLost, peers,
               name_ranks(peers) + " exited or closed the communicator without matching " + what +
                   " of " + name_ranks({group_.world_rank()})});
}

StalledTransfer P2pProgress::describe(const Batch& batch) const {
  const Transfer& first = *std::ranges::find_if(batch, is_pending);
  return {describe_transfer(first), possible_peers(first)};
}

std::vector<int> P2pProgress::possible_peers(const Transfer& transfer) const {
  if (transfer.peer != Transfer::kAnyPeer) return {transfer.peer};
  std::vector<int> peers;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() || group_.size() == 1) peers.push_back(rank);
  }
  return peers;
}

}  // namespace mixcomm
