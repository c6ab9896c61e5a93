#pragma once

#include <array>
#include <atomic>
#include <iterator>

#include "core/call.h"

namespace mixcomm {

// A collective on contiguous memory. `out` and `in` are null where the call has none. They do
// not overlap, except that one may be exactly this rank's part of the other, or all of it.
struct FlatCall {
  const Call& call;
  std::byte* out;
  const std::byte* in;
};

// Something that moves data. Its collectives are called one at a time, in the group's order.
class Backend {
 public:
  struct Counters {
    std::atomic<uint64_t> calls = 0, bytes = 0;
  };

  explicit Backend(BackendId id) : id_(id) {}
  virtual ~Backend() = default;

  virtual void run(const FlatCall& flat) = 0;
  // Whether every call that has returned is also finished.
  virtual bool is_idle() { return true; }
  // False if `out` and `in` must not overlap at all, except in a reduction of one tensor.
  virtual bool works_in_place(Op) const { return true; }
  // The first step of closing: gives up the receives that nothing has matched.
  virtual void stop_receiving() {}
  // Before the group is left: finishes whatever calls that have returned left undone.
  virtual void flush() {}
  // After it is left: no thread of the backend runs on.
  virtual void stop() {}

  BackendId id() const { return id_; }
  const Counters& counters(Op op) const { return counters_[static_cast<size_t>(op)]; }
  void count(Op op, size_t bytes) {
    Counters& counters = counters_[static_cast<size_t>(op)];
    counters.calls.fetch_add(1, std::memory_order_relaxed);
    counters.bytes.fetch_add(bytes, std::memory_order_relaxed);
  }

 private:
  const BackendId id_;
  std::array<Counters, std::size(kOpNames)> counters_;
};

}  // namespace mixcomm
