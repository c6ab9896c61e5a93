#pragma once

#include <array>
#include <atomic>
#include <iterator>

#include "core/call.h"
#include "runtime/request.h"
#include "runtime/transfer.h"

namespace mixcomm {

// A collective on contiguous memory. `out` and `in` are null where the call has none. They do
// not overlap, except that one may be exactly this rank's part of the other, or all of it.
struct FlatCall {
  const Call& call;
  std::byte* out;
  const std::byte* in;
};

// A backend as the engine sees it: `Native`, or a `LibraryBackend` around one written in Python.
class Backend {
 public:
  struct Counters {
    std::atomic<uint64_t> calls = 0, bytes = 0;
  };

  // Messages longer than `eager_limit` stay with their sender until they are matched.
  Backend(BackendId id, std::shared_ptr<Group> group, size_t eager_limit)
      : group_(std::move(group)), id_(id), eager_limit_(eager_limit) {}
  virtual ~Backend() = default;

  // Called one at a time, in the group's order.
  virtual void run(const FlatCall& flat) = 0;
  // Starts sends and receives, from any thread. `async`: the caller will not wait at once.
  virtual std::shared_ptr<Request> post(std::vector<Transfer> transfers, bool async) = 0;
  // One blocking send or receive. Returns its peer.
  virtual int run_transfer(Transfer& transfer);
  // In the turn of a brief call: tells the peers that this rank is about to make it, and waits a
  // moment for them to say the same.
  virtual bool peers_are_ready() { return false; }
  // Whether every call that has returned is also finished.
  virtual bool is_idle() { return true; }
  // False if `out` and `in` must not overlap at all, except in a reduction of one tensor.
  virtual bool works_in_place(Op) const { return true; }
  // The first step of closing: gives up the receives that nothing has matched.
  virtual void stop_receiving() {}
  // Before the group is left: finishes whatever calls that have returned left undone.
  virtual void flush() {}
  // After it is left: no transfer is pending, and nothing is polled.
  virtual void stop() {}

  BackendId id() const { return id_; }
  bool is_library() const { return is_library_; }
  const Counters& counters(Op op) const { return counters_[static_cast<size_t>(op)]; }
  void count(Op op, size_t bytes) {
    Counters& counters = counters_[static_cast<size_t>(op)];
    counters.calls.fetch_add(1, std::memory_order_relaxed);
    counters.bytes.fetch_add(bytes, std::memory_order_relaxed);
  }
  void count(const Call& call) {
    count(call.signature.op,
          std::max(call.in ? call.in->bytes() : 0, call.out ? call.out->bytes() : 0));
  }

 protected:
  // Counts and records transfers that are about to start, and decides whether sends are eager.
  // It raises if the group is unusable, or a receiver has closed.
  void begin(std::span<Transfer> transfers, bool async);
  // The same, and sets their `flat`.
  void begin_on_host(std::span<Transfer> transfers, bool async);
  // `run_transfer`, by way of a request from `post`.
  template <class Post>
  static int post_and_wait(Transfer& transfer, Post post) {
    const int peer = transfer.peer;
    std::vector<Transfer> transfers;
    transfers.push_back(std::move(transfer));
    const std::shared_ptr<Request> request = post(std::move(transfers));
    request->wait();
    return request->source().value_or(peer);
  }

  const std::shared_ptr<Group> group_;

 private:
  const BackendId id_;
  const bool is_library_ = backend_info(id_).is_library;
  const size_t eager_limit_;
  std::array<Counters, std::size(kOpNames)> counters_;
};

}  // namespace mixcomm
