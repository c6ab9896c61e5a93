#include "native/p2p_progress.h"

#include <algorithm>

#include "runtime/request.h"

namespace mixcomm {
namespace {

// How long a closing rank stays to hear whether its last short messages were the right shape.
// It need not stay for their delivery: they outlive it in shared memory.
constexpr Seconds kVerdictTime{1};

bool is_pending(const Transfer& transfer) { return transfer.state == Transfer::State::Pending; }
bool has_ended(const Courier::Batch& batch) { return std::ranges::none_of(batch, is_pending); }

std::string describe_transfer(const Transfer& transfer) {
  return std::string(transfer.sending ? "send(" : "recv(") +
         describe_elements(transfer.buffer.dtype, transfer.buffer.count) +
         ", tag=" + std::to_string(transfer.tag) + ")";
}

}  // namespace

// Waiting on sockets is as if crowded: the kernel needs a core too, for the network.
Courier::Courier(std::byte* memory, Group& group, const Layout& layout, Switchboard* switchboard,
                 bool crowded)
    : group_(group),
      crowded_(crowded || switchboard),
      mailbox_(memory, group, layout, switchboard) {}

Courier::~Courier() { stop(); }

// `wait_until`, on the mailbox's bell or its sockets. The mutex is not held.
template <class Ready, class BeforeNap>
void Courier::await(Ready&& ready, BeforeNap&& before_nap) {
  struct {
    Courier& courier;
    bool sleep_unless(Ready& ready, Seconds limit) {
      std::unique_lock lock(courier.mutex_);
      Poller sockets = courier.mailbox_.sockets();
      lock.unlock();
      if (sockets.empty()) return courier.mailbox_.bell().sleep_unless(ready, limit);
      sockets.expect_more();  // No call waits for both a socket and the bell.
      return sockets.sleep_unless(ready, limit);
    }
  } sleeper{*this};
  wait_until(ready, sleeper, crowded_, before_nap);
}

void Courier::post(const std::shared_ptr<Batch>& batch, bool unattended) {
  std::lock_guard lock(mutex_);
  group_.check();
  // A short send would otherwise end at once, and be lost.
  for (const Transfer& transfer : *batch) {
    if (!transfer.sending || group_.presence(transfer.peer) == Group::Presence::Here) continue;
    blame_deserters({transfer.peer}, "the " + describe_transfer(transfer));
    group_.raise();
  }
  in_flight_.push_back(batch);
  try {
    for (Transfer& transfer : *batch) mailbox_.post(transfer);
  } catch (const Failed&) {
    mailbox_.abandon_all();
    for (Transfer& transfer : *batch) transfer.state = Transfer::State::Abandoned;
  }
  advance();
  // A thread that sleeps on the bell must now watch sockets too.
  if (!mailbox_.sockets().empty()) mailbox_.bell().ring();
  if (!unattended || mailbox_.idle()) return;
  if (!thread_.joinable())
    thread_ = start_background_thread("mixcomm-courier", [this] { serve(); });
  changed_.notify_all();
}

bool Courier::is_completed(const Batch& batch) {
  std::lock_guard lock(mutex_);
  if (!has_ended(batch) && !advance()) fail_if_deserted(batch);
  return has_ended(batch);
}

bool Courier::wait(const Batch& batch, std::optional<Seconds> limit) {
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
    const auto before_nap = [&] {
      std::lock_guard inner(mutex_);
      fail_if_deserted(batch);
      if (!watch && !has_ended(batch)) watch.emplace(group_, describe(batch));
    };
    const auto stand_down = [&] {
      lock.lock();
      --waiters_;
      if (stopped_ || !mailbox_.idle()) changed_.notify_all();
    };

    ++waiters_;
    lock.unlock();
    try {
      while (!over) await(moved_or_over, before_nap);
    } catch (...) {
      group_.abort("was interrupted in a send or receive");
      stand_down();
      mailbox_.abandon_all();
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

bool Courier::is_idle() {
  std::lock_guard lock(mutex_);
  return mailbox_.idle();
}

void Courier::stop_receiving() {
  std::lock_guard lock(mutex_);
  if (group_.failed()) return mailbox_.abandon_all();
  while (advance()) {
  }
  mailbox_.abandon_unmatched_receives();
}

void Courier::flush() {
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
  wait_until([&] { return mailbox_.all_sends_settled() || group_.failed() || deadline.passed(); },
             mailbox_.bell(), crowded_, [] {});
  if (std::vector<int> peers = mailbox_.left_with_sends_unmatched();
      !peers.empty() && !group_.failed()) {
    blame_deserters(std::move(peers), "a send");
    group_.raise();
  }
}

void Courier::stop() {
  std::unique_lock lock(mutex_);
  if (std::exchange(stopped_, true)) return;
  mailbox_.abandon_all();
  mailbox_.close();
  in_flight_.clear();
  mailbox_.bell().ring();
  changed_.notify_all();
  lock.unlock();
  if (thread_.joinable()) thread_.join();
}

// Returns whether anything changed. The mutex is held.
bool Courier::advance() {
  if (mailbox_.idle() && in_flight_.empty()) return false;
  bool changed = false;
  const size_t pending = mailbox_.pending();
  try {
    changed = mailbox_.progress() || mailbox_.pending() != pending;
    // What has arrived is still delivered; only a wait is cut short by a failure.
    if (!changed && group_.failed()) mailbox_.abandon_all();
  } catch (const std::exception& error) {
    group_.fail({Failure::Kind::Other,
                 {group_.world_rank()},
                 name_ranks({group_.world_rank()}) + " failed: " + error.what()});
    mailbox_.abandon_all();
  }
  const size_t before = in_flight_.size();
  if (mailbox_.idle()) in_flight_.clear();
  while (!in_flight_.empty() && has_ended(*in_flight_.front())) in_flight_.pop_front();
  // One receive may stay pending for ever, and must not keep all later batches alive.
  if (changed && in_flight_.size() > 2 * mailbox_.pending()) {
    in_flight_.remove_if([](const auto& batch) { return has_ended(*batch); });
  }
  changed |= in_flight_.size() != before;
  if (changed && waiters_ > 0) mailbox_.bell().ring();
  return changed;
}

void Courier::serve() {
  const auto unneeded = [&] { return mailbox_.idle() || waiters_ > 0; };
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
void Courier::fail_if_deserted(const Batch& batch) {
  for (const Transfer& transfer : batch) {
    if (!is_pending(transfer)) continue;
    // A closing rank matches nothing more, but it still delivers its sends.
    const auto gone = transfer.sending ? Group::Presence::Closing : Group::Presence::Left;
    std::vector<int> peers = possible_peers(transfer);
    if (std::ranges::any_of(peers, [&](int peer) { return group_.presence(peer) < gone; }))
      continue;
    const auto heard_all = [&](int peer) { return mailbox_.has_heard_all_of(peer); };
    if (!transfer.sending && !std::ranges::all_of(peers, heard_all)) continue;
    // They wrote their last packets before they said so.
    while (advance()) {
    }
    if (mailbox_.is_matched(transfer)) continue;
    blame_deserters(std::move(peers), "the " + describe_transfer(transfer));
    return mailbox_.abandon_all();
  }
}

void Courier::blame_deserters(std::vector<int> peers, const std::string& what) {
  for (int& peer : peers) peer = group_.world_ranks()[peer];
  group_.fail({Failure::Kind::PeerLost, peers,
               name_ranks(peers) + " exited or closed the communicator without matching " + what +
                   " of " + name_ranks({group_.world_rank()})});
}

StalledTransfer Courier::describe(const Batch& batch) const {
  const Transfer& first = *std::ranges::find_if(batch, is_pending);
  return {describe_transfer(first), possible_peers(first)};
}

std::vector<int> Courier::possible_peers(const Transfer& transfer) const {
  if (transfer.peer != Transfer::kAnyPeer) return {transfer.peer};
  std::vector<int> peers;
  for (int rank = 0; rank < group_.size(); ++rank) {
    if (rank != group_.rank() || group_.size() == 1) peers.push_back(rank);
  }
  return peers;
}

}  // namespace mixcomm
