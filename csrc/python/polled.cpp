#include "python/polled.h"

#include <nanobind/stl/optional.h>

#include <set>

#include "python/library_call.h"

namespace mixcomm {
namespace {

// Each poll takes the GIL from the program. MPI moves data only while somebody is in one of its
// calls, whereas a GPU needs only to be watched.
constexpr Seconds kShortestPause{0.0005}, kLongestPause{0.005};
// Delivering this much takes microseconds even with strides, so the GIL may be held meanwhile.
constexpr size_t kMostBytesUnderGil = 16 << 10;

}  // namespace

class PolledRequests::Polled final : public Operation {
 public:
  Polled(std::shared_ptr<PolledRequests> owner, uint64_t id, nb::handle operation,
         Description description)
      : owner_(std::move(owner)),
        group_(*owner_->group_),
        id_(id),
        operation_(keep_alive(operation)),
        is_stream_ordered_(description.is_stream_ordered),
        is_receive_(!owner_->on_stream_ && !description.transfers[0].sending),
        is_collective_(description.collective.has_value()),
        is_small_(!owner_->on_stream_ &&
                  description.transfers[0].buffer.bytes() <= kMostBytesUnderGil),
        description_(std::move(description)) {
    set_pending(true);
    // A receive on a stream cannot be withdrawn, so it counts as matched.
    for (Transfer& transfer : description_.transfers) {
      if (!owner_->on_stream_ || transfer.sending) continue;
      if (!source_) source_ = transfer.peer;
      transfer.match(group_, transfer.peer);
    }
  }
  static Polled& of(const Request& request) { return static_cast<Polled&>(request.operation()); }

  bool is_receive() const { return is_receive_; }
  bool is_stream_ordered() const override { return is_stream_ordered_; }
  std::optional<int> source() const override { return source_; }

  void wait_on_stream(Tensors tensors) override {
    in_python(group_, [&] {
      static const nb::handle method = interned("wait_on_stream");
      if (const std::shared_ptr<void> operation = operation_) {
        object_in(operation).attr(method)(tensors == Tensors::Release);
      }
    });
  }

  void trace_wait_on_stream() override {
    in_python(group_, [&] {
      if (const std::shared_ptr<void> operation = operation_) {
        object_in(operation).attr("trace_wait")(Origin::here().site);
      }
    });
  }

  // A collective's callback may make collectives, which would have no place on a worker.
  std::shared_ptr<Request> on_done(Request& request, Callback callback) override {
    if (is_collective_) wait(request, Deadline(std::nullopt));
    return Operation::on_done(request, std::move(callback));
  }

  // For the progress thread. It also has the watchdog time a launch, which no host thread waits
  // for.
  void poll(Request& request) {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock) return;
    advance(request, std::nullopt, owner_->on_stream_);
    if (owner_->on_stream_ && !watch_ && !request.is_done()) watch(watch_, false);
  }

  void test(Request& request) override {
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (lock) advance(request, Seconds(), true);
  }

  void wait(Request& request, const Deadline& deadline) override {
    std::optional<Waits::Watch> watched;
    // The first round is short, so that the wait is posted before a signal handler can run in it.
    for (Seconds round{0.001};; round = kCheckInterval) {
      {
        const std::lock_guard lock(mutex_);
        advance(request, deadline.left(round), true);
        if (request.is_done() || deadline.passed()) return;
        if (!watched) watch(watched, !deadline.is_set());
      }
      check_signals();
    }
  }

  // For a receive of a closing rank, which is no failure if its peer has left.
  void try_to_finish(Request& request) {
    const std::lock_guard lock(mutex_);
    advance(request, Seconds(), false);
  }

  bool is_being_sent_to(const Request& request) {
    const std::lock_guard lock(mutex_);
    if (request.is_done() || error_) return false;
    const Transfer& receive = description_.transfers[0];
    const std::vector<int> peers = group_.membership().candidates(receive.dependency(nullptr));
    return std::ranges::any_of(peers, [&](int peer) {
      return group_.flow().has_call_pending(peer, owner_->backend_, receive.tag);
    });
  }

  void cancel(Request& request) override {
    const std::lock_guard lock(mutex_);
    abandon(request);
  }

 private:
  // The mutex is held in what follows. A peer's leaving is no failure unless `check_peers`.
  void advance(Request& request, std::optional<Seconds> limit, bool check_peers) {
    if (request.is_done()) return;
    if (!error_) {
      // Asking, dropping the tensor and dropping the operation would each take it anew.
      std::optional<HoldingGil> gil;
      if (is_small_) gil.emplace();
      if (ask_library(limit)) return succeed(request);
    }
    if (request.is_done()) return;  // A signal handler has closed the communicator.
    if (check_peers) fail_if_unfinishable();
    if (group_.failed()) return abandon(request);
    if (error_ && limit > Seconds()) group_.failure().await([] { return false; }, limit);
  }

  bool ask_library(std::optional<Seconds> limit) {
    try {
      return in_python(group_, [&] {
        static const nb::handle wait = interned("wait"), test = interned("test"),
                                source = interned("source");
        const nb::object operation = nb::borrow(object_in(operation_));
        const bool done =
            nb::cast<bool>(limit ? operation.attr(wait)(limit->count()) : operation.attr(test)());
        if (done && is_receive_) source_ = nb::cast<std::optional<int>>(operation.attr(source));
        return done;
      });
    } catch (const Interrupt&) {
      throw;
    } catch (const Failed& failed) {
      group_.fail(failed.failure());
    } catch (const std::exception& error) {
      error_ = error.what();
    }
    return false;
  }

  void fail_if_unfinishable() {
    const auto has_lasted = [](std::optional<Deadline>& grace) {
      return (grace ? *grace : grace.emplace(kGraceTime)).passed();
    };
    Membership& membership = group_.membership();
    if (description_.collective) {
      membership.fail_if_peer_lost(collective(), [&] { return describe(); });
    }
    // A library does not say whether the data of a rank that has left is still on its way.
    const auto is_drained = [&](int) { return error_ || has_lasted(since_peer_left_); };
    for (const Transfer& transfer : description_.transfers) {
      membership.fail_if_peer_lost(transfer.dependency(is_drained),
                                   [&] { return "the " + describe(); });
    }
    if (error_ && has_lasted(since_error_)) blame_library(group_, owner_->backend_, *error_);
  }

  void succeed(Request& request) {
    if (request.is_done()) return;
    set_pending(false);
    for (Transfer& transfer : description_.transfers) {
      if (is_receive_) {
        source_ = transfer.peer == Transfer::kAnyPeer ? source_.value_or(0) : transfer.peer;
        transfer.match(group_, *source_);
      }
      transfer.end(group_, true);
    }
    description_.transfers.clear();
    {
      const HoldingGil gil;  // It guards this against `wait_on_stream`.
      operation_.reset();
    }
    request.succeed();
    retire();
  }

  void abandon(Request& request) {
    if (request.is_done()) return;
    try {
      in_python(group_, [&] { object_in(operation_).attr("cancel")(); });
    } catch (const std::exception&) {
      // The group has its failure already.
    }
    if (request.is_done()) return;
    set_pending(false);
    for (Transfer& transfer : description_.transfers) transfer.end(group_, false);
    if (owner_->on_stream_) group_.failure().mark_affected();
    leak(operation_);
    leak(std::make_shared<std::vector<Transfer>>(std::move(description_.transfers)));
    request.abandon();
    retire();
  }

  // Tells a closing peer whether this call still needs it.
  void set_pending(bool pending) {
    const auto set = [&](int peer, int tag) {
      group_.flow().set_pending(peer, owner_->backend_, tag, pending);
    };
    if (is_collective_) set(Transfer::kAnyPeer, 0);
    for (const Transfer& transfer : description_.transfers) {
      if (!is_receive_) set(transfer.peer, transfer.tag);
    }
  }

  void retire() {
    watch_.reset();
    std::lock_guard lock(owner_->mutex_);
    owner_->in_flight_.erase(id_);
  }

  Dependency collective() const {
    return {.kind = Dependency::Kind::Collective, .number = description_.collective->number};
  }

  std::string describe() const {
    if (is_collective_) return description_.collective->describe();
    const std::string& text = description_.text;
    return (text.empty() ? description_.transfers[0].describe() : text) + " on " +
           backend_info(owner_->backend_).name;
  }

  void watch(std::optional<Waits::Watch>& slot, bool blocks) {
    std::set<int> peers;
    const auto add = [&](const Dependency& dependency) {
      for (int peer : group_.membership().candidates(dependency)) peers.insert(peer);
    };
    if (description_.collective) add(collective());
    for (const Transfer& transfer : description_.transfers) add(transfer.dependency(nullptr));
    if (peers.empty()) return;
    StalledTransfer stalled{describe(), {peers.begin(), peers.end()}, std::nullopt};
    if (is_collective_) stalled.collective = description_.collective->number;
    slot.emplace(group_.waits(), std::move(stalled), blocks);
  }

  const std::shared_ptr<PolledRequests> owner_;
  Group& group_;
  const uint64_t id_;
  std::shared_ptr<void> operation_;
  const bool is_stream_ordered_, is_receive_, is_collective_, is_small_;

  std::recursive_mutex mutex_;  // A signal handler may come back here from within the library.
  Description description_;
  std::optional<int> source_;
  std::optional<std::string> error_;
  std::optional<Deadline> since_error_, since_peer_left_;
  std::optional<Waits::Watch> watch_;
};

PolledRequests::PolledRequests(std::shared_ptr<Group> group, BackendId backend, bool on_stream)
    : group_(std::move(group)),
      backend_(backend),
      on_stream_(on_stream),
      backoff_(on_stream_ ? kCheckInterval : kShortestPause,
               on_stream_ ? kCheckInterval : kLongestPause) {}

std::shared_ptr<Request> PolledRequests::on_stream(std::shared_ptr<Group> group,
                                                   nb::handle operation) {
  return make_fork_safe<PolledRequests>(std::move(group), BackendId::None, true)
      ->add(operation, {"local work", {}, std::nullopt, true}, true);
}

std::shared_ptr<Request> PolledRequests::add(nb::handle operation, Description description,
                                             bool async) {
  std::lock_guard lock(mutex_);
  if (description.collective) launched_.last_collective = description.collective->number;
  for (const Transfer& transfer : description.transfers) {
    if (!on_stream_ || !transfer.sending) continue;
    launched_.sent[transfer.peer] = group_->flow().sent(transfer.peer);
  }
  const uint64_t id = next_id_++;
  const auto request = in_flight_[id] = std::make_shared<Request>(
      group_, std::make_unique<Polled>(shared_from_this(), id, operation, std::move(description)));
  if (async) wake_progress_thread();
  return request;
}

bool PolledRequests::poll() {
  bool any = false;
  if (!on_stream_) {
    for (const auto& request : in_flight()) {
      Polled::of(*request).poll(*request);
      any |= request->is_done();
    }
    return any;
  }
  // A stream ends its work in order.
  for (auto oldest = in_flight(1); !oldest.empty(); oldest = in_flight(1), any = true) {
    Polled::of(*oldest[0]).poll(*oldest[0]);
    if (!oldest[0]->is_done()) break;
  }
  return any;
}

bool PolledRequests::is_idle() {
  const HoldingGil gil;
  poll();
  return in_flight(1).empty();
}

void PolledRequests::finish_matched_receives() {
  std::vector<std::shared_ptr<Request>> receives = in_flight();
  std::erase_if(receives, [](const auto& request) { return !Polled::of(*request).is_receive(); });
  const auto is_matched = [](const auto& request) {
    return Polled::of(*request).is_being_sent_to(*request);
  };
  // A send may begin during a round, and one that has ended may still have data on its way. So the
  // last round is one with no send in flight either before or after it.
  for (bool before = std::ranges::any_of(receives, is_matched); !receives.empty();) {
    for (const Deadline round(kGraceTime); !receives.empty() && !round.passed();) {
      for (const auto& request : receives) Polled::of(*request).try_to_finish(*request);
      std::erase_if(receives, [](const auto& request) { return request->is_done(); });
      if (!receives.empty()) group_->failure().await([] { return false; }, kShortestPause);
    }
    const bool after = std::ranges::any_of(receives, is_matched);
    if (!before && !after) break;
    before = after;
  }
}

void PolledRequests::flush() {
  for (const auto& request : in_flight()) {
    Polled& polled = Polled::of(*request);
    if (!polled.is_receive()) polled.wait(*request, Deadline(std::nullopt));
  }
  // The data of a kernel that has ended may still be here, and closing the library would drop it.
  std::unique_lock lock(mutex_);
  const FlowControl::Calls launched = launched_;
  lock.unlock();
  group_->flow().await_peers(backend_, launched);
}

void PolledRequests::abandon_all() {
  for (const auto& request : in_flight()) Polled::of(*request).cancel(*request);
}

std::vector<std::shared_ptr<Request>> PolledRequests::in_flight(size_t most) {
  std::lock_guard lock(mutex_);
  std::vector<std::shared_ptr<Request>> requests;
  for (const auto& [id, request] : in_flight_) {
    if (requests.size() == most) break;
    requests.push_back(request);
  }
  return requests;
}

// The mutex is held.
void PolledRequests::wake_progress_thread() {
  const auto poll_once = [weak = weak_from_this()]() -> std::optional<Seconds> {
    const std::shared_ptr<PolledRequests> self = weak.lock();
    if (!self || self->in_flight(1).empty()) return std::nullopt;
    const HoldingGil gil;
    const bool any_ended = self->poll();
    std::lock_guard lock(self->mutex_);
    if (any_ended) self->backoff_.reset();
    return self->backoff_.pause();
  };
  if (!source_) source_ = std::make_shared<ProgressThread::Source>(poll_once, on_stream_);
  backoff_.reset();
  ProgressThread::with_gil().wake(source_, backoff_.pause());
}

void leak(std::shared_ptr<void> memory) {
  struct Leaked {
    std::mutex mutex;
    std::vector<std::shared_ptr<void>> all;
  };
  Leaked& leaked = per_process<Leaked>();
  std::lock_guard lock(leaked.mutex);
  leaked.all.push_back(std::move(memory));
}

}  // namespace mixcomm
