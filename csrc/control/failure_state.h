#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <vector>

#include "control/channel.h"
#include "core/failure.h"
#include "tracing/recorder.h"

namespace mixcomm {

// A group's first failure, which is final. Thread-safe.
class FailureState {
 public:
  FailureState(ControlChannel& channel, CallRecorder& recorder)
      : channel_(channel), recorder_(recorder) {}

  bool failed() const { return failed_.load(std::memory_order_acquire); }
  // These three need `failed()`.
  const Failure& cause() const { return error_->failure(); }
  void mark_seen() { error_->mark_seen(); }
  [[noreturn]] void raise();

  // Unless there is a failure already, this becomes it, here and on the peers.
  void fail(Failure failure) { set(std::move(failure), true); }
  void on_frame(std::string_view payload);
  // Repeats it, for a peer that may hear that this rank goes before it hears why.
  void tell_peers();
  // Makes later calls raise, on this rank alone.
  void close();
  // From now on the two groups fail together, with one error for the program to see.
  void link_to(FailureState& other);

  // Says that the failure has cost this rank a call.
  void mark_affected() { affected_ = true; }
  // Such a failure, if the program has not been told of it.
  std::optional<Failed> unseen() const;

  // Sleeps until `ready()`, for which `notify` is called, or until the group fails or `limit`
  // passes. Returns `ready()`.
  template <class Ready>
  bool await(Ready&& ready, std::optional<Seconds> limit = std::nullopt) {
    const Deadline deadline(limit);
    const auto over = [&] { return ready() || failed() || deadline.passed(); };
    while (!news_.sleep_unless(over, deadline.left(kCheckInterval))) check_signals();
    return ready();
  }
  void notify() { news_.ring(); }
  // A failure rings `bell` too, so that its sleepers need not wait for their next look.
  void add_bell(Doorbell& bell);
  void remove_bell(Doorbell& bell);

 private:
  void set(Failure failure, bool tell);
  void adopt(const Failed& error, bool tell);

  ControlChannel& channel_;
  CallRecorder& recorder_;
  std::optional<Failed> error_;
  std::atomic<bool> failed_ = false, affected_ = false;
  std::shared_ptr<std::vector<FailureState*>> linked_;  // this one among them
  Doorbell news_;
  std::vector<Doorbell*> bells_;
};

}  // namespace mixcomm
