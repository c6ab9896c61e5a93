#include "native/p2p_progress.h"

#include <algorithm>

namespace mixcomm {
namespace {

// The most that a transfer which nobody waits for is left unpolled.
constexpr Seconds kLongestPause{0.001};

}  // namespace

// Transfers that are in flight together.
class P2pProgress::Batch final : public Operation {
 public:
  Batch(std::shared_ptr<P2pProgress> progress, std::vector<Transfer> all)
      : transfers(std::move(all)), pending(transfers.size()), progress_(std::move(progress)) {}
  static Batch& of(const Request& request) { return static_cast<Batch&>(request.operation()); }

  const std::shared_ptr<P2pProgress>& progress() const { return progress_; }

  void test(Request&) override {
    std::lock_guard lock(progress_->mutex_);
    if (!progress_->advance()) progress_->fail_if_peer_lost(*this);
  }
  void wait(Request& request, const Deadline& deadline) override {
    progress_->wait(request, deadline);
  }
  void cancel(Request&) override {
    std::lock_guard lock(progress_->mutex_);
    progress_->matching_.abandon_all();
  }
  std::optional<int> source() const override {
    const auto receive = std::ranges::find(transfers, false, &Transfer::sending);
    return receive == transfers.end() ? std::nullopt : std::optional(receive->peer);
  }

  std::vector<Transfer> transfers;
  size_t pending;
  bool succeeded = true;
  std::optional<std::list<std::shared_ptr<Request>>::iterator> place;  // in `in_flight_`

 private:
  const std::shared_ptr<P2pProgress> progress_;
};

// Waiting on sockets is as if oversubscribed: the kernel needs a core too, for the network.
P2pProgress::P2pProgress(Transport& transport, HostHeaps& heaps, Group& group, const Layout& layout,
                         TcpEndpoint* endpoint, bool oversubscribed)
    : group_(group),
      oversubscribed_(oversubscribed || endpoint),
      matching_(transport, heaps, group, layout, endpoint,
                std::bind_front(&P2pProgress::on_end, this)),
      backoff_({}, kLongestPause) {}

std::shared_ptr<Request> P2pProgress::post(std::shared_ptr<void> owner,
                                           std::vector<Transfer> transfers, bool async) {
  const auto request = std::make_shared<Request>(
      group_.shared_from_this(),
      std::make_unique<Batch>(std::shared_ptr<P2pProgress>(std::move(owner), this),
                              std::move(transfers)));
  Batch& batch = Batch::of(*request);
  if (batch.transfers.empty()) return request->succeed(), request;
  std::lock_guard lock(mutex_);
  group_.check();
  if (self_.expired()) self_ = batch.progress();
  for (Transfer& transfer : batch.transfers) transfer.request = request.get();
  for (Transfer& transfer : batch.transfers) {
    try {
      matching_.post(transfer);
    } catch (const std::exception& error) {
      blame_this_rank(error);
      if (!transfer.ended) matching_.abandon(transfer);
    }
  }
  if (group_.failed()) matching_.abandon_all();
  advance();
  // A thread that sleeps on the bell must now watch sockets too.
  if (!matching_.sockets().empty()) matching_.bell().ring();
  if (request->is_done()) return request;
  batch.place = in_flight_.insert(in_flight_.end(), request);
  const auto is_brief = [](const Transfer& each) { return each.buffer.bytes() <= kBriefBytes; };
  if (async) {
    wake_progress_thread(std::ranges::all_of(batch.transfers, is_brief) ? kBriefDelay : Seconds());
  }
  return request;
}

bool P2pProgress::try_at_once(Transfer& transfer) {
  const std::lock_guard lock(mutex_);
  if (stopped_ || group_.failed()) return false;
  group_.waits().note_caller();
  return matching_.try_at_once(transfer, SpinPolicy::of_this_thread(oversubscribed_).spins);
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
  const auto requests = in_flight_;
  lock.unlock();
  for (const auto& request : requests) wait(*request, Deadline(std::nullopt));
  lock.lock();
  matching_.announce_end();
}

void P2pProgress::stop() {
  std::lock_guard lock(mutex_);
  if (std::exchange(stopped_, true)) return;
  matching_.abandon_all();
  matching_.close();
  matching_.bell().ring();
}

// Returns whether anything changed.
bool P2pProgress::advance() {
  if (matching_.idle()) return false;
  const size_t pending = matching_.pending();
  bool moved = false;
  try {
    moved = matching_.progress() || matching_.pending() != pending;
    // What has arrived is still delivered; only a wait is cut short by a failure.
    if (!moved && group_.failed()) matching_.abandon_all();
  } catch (const std::exception& error) {
    blame_this_rank(error);
    matching_.abandon_all();
  }
  moved |= matching_.pending() != pending;
  if (moved && waiters_ > 0) matching_.bell().ring();
  return moved;
}

// Unless the group has failed already, as after a mismatch.
void P2pProgress::blame_this_rank(const std::exception& error) {
  const std::vector<int> me = {group_.world_rank()};
  group_.fail({Failure::Cause::Other, me, name_ranks(me) + " failed: " + error.what()});
}

void P2pProgress::on_end(Transfer& transfer, bool succeeded) {
  Request& request = *transfer.request;
  Batch& batch = Batch::of(request);
  batch.succeeded &= succeeded;
  if (--batch.pending > 0) return;
  batch.succeeded ? request.succeed() : request.abandon();
  if (batch.place) in_flight_.erase(*batch.place);
}

void P2pProgress::fail_if_peer_lost(const Batch& batch) {
  if (!group_.membership().anyone_closing()) return;
  for (const Transfer& transfer : batch.transfers) {
    const auto is_drained = [&](int peer) {
      if (transfer.ended || !matching_.has_all_from(peer)) return false;
      while (advance()) {
      }
      return !transfer.matched;
    };
    if (!transfer.ended &&
        group_.membership().fail_if_peer_lost(transfer.dependency(is_drained),
                                              [&] { return "the " + transfer.describe(); })) {
      return matching_.abandon_all();
    }
  }
}

void P2pProgress::wake_progress_thread(Seconds delay) {
  if (matching_.idle()) return;
  if (!source_) {
    source_ = std::make_shared<ProgressThread::Source>([weak = self_] {
      const auto self = weak.lock();
      return self ? self->poll() : std::nullopt;
    });
  }
  backoff_.reset();
  ProgressThread::without_gil().wake(source_, delay);
}

void P2pProgress::wait(Request& request, const Deadline& deadline) {
  const Batch& batch = Batch::of(request);
  std::optional<Waits::Watch> watch;
  const auto moved_or_over = [&] {
    std::lock_guard lock(mutex_);
    waiter_polled_ = true;
    return advance() || request.is_done() || deadline.passed();
  };
  const auto before_sleep = [&] {
    std::lock_guard lock(mutex_);
    fail_if_peer_lost(batch);
    if (watch || request.is_done()) return;
    const Transfer& first = *std::ranges::find(batch.transfers, false, &Transfer::ended);
    const std::vector<int> peers = group_.membership().candidates(first.dependency(nullptr));
    watch.emplace(group_.waits(), StalledTransfer{first.describe(), peers}, !deadline.is_set());
    wake_progress_thread();  // It takes over while a signal handler holds this thread up.
  };
  struct Waiter {
    explicit Waiter(P2pProgress& owner) : progress(owner) {
      std::lock_guard lock(progress.mutex_);
      ++progress.waiters_;
    }
    ~Waiter() {
      std::lock_guard lock(progress.mutex_);
      --progress.waiters_;
      progress.wake_progress_thread();
    }
    // For `wait_until`: sleeps on the bell, or on the sockets.
    bool sleep_unless(decltype(moved_or_over)& ready, Seconds limit) {
      std::unique_lock lock(progress.mutex_);
      Poller sockets = progress.matching_.sockets();
      lock.unlock();
      if (sockets.empty()) return progress.matching_.bell().sleep_unless(ready, limit);
      sockets.expect_more();  // No call waits for both a socket and the bell.
      return sockets.sleep_unless(ready, limit);
    }
    P2pProgress& progress;
  } waiter(*this);
  do {
    wait_until(moved_or_over, waiter, oversubscribed_, before_sleep);
  } while (!request.is_done() && !deadline.passed());
}

std::optional<Seconds> P2pProgress::poll() {
  std::lock_guard lock(mutex_);
  if (matching_.idle()) return std::nullopt;
  if (waiters_ > 0 && std::exchange(waiter_polled_, false)) return 2 * kCheckInterval;
  if (advance()) backoff_.reset();
  return backoff_.pause();
}

}  // namespace mixcomm
