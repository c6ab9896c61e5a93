#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "control/group.h"

namespace mixcomm {

class Request;

// On two ranks an all-reduce of this size takes 5 µs, and a hand-off and its return about 30.
inline constexpr size_t kBriefBytes = 64 << 10;
// A call that is no larger is left this long to the thread that may be about to wait for it. Waking
// another takes that thread about 5 µs, and so calls in a row pay it only once in this time.
inline constexpr Seconds kBriefDelay{200e-6};

// Neither function may throw.
struct Callback {
  std::function<void()> run;
  // Called if the program issues a collective while `run` still waits for its turn. See Queue.
  std::function<void()> on_overtaken = nullptr;
};

// What a wait on a GPU stream does with the call's tensors. torch reuses freed memory in the order
// of the program's stream, so they can go as soon as that one waits.
enum class Tensors : bool { Release, Keep };

// What moves a request on: a queue, a transport or a library. It ends the request by calling
// `succeed`, `fail` or `abandon`.
class Operation {
 public:
  virtual ~Operation() = default;

  // The program has asked. Makes what progress it can without blocking.
  virtual void test(Request& request) = 0;
  // Returns when the request is done or `deadline` has passed. It runs signal handlers.
  virtual void wait(Request& request, const Deadline& deadline) = 0;
  // The group has failed. Returns when the caller's memory is left alone.
  virtual void cancel(Request& request) = 0;

  virtual void finish_if_brief(Request&) {}
  // The default runs `callback` on a worker.
  virtual std::shared_ptr<Request> on_done(Request& request, Callback callback);
  virtual void set_deadline(Request& request, Seconds limit);
  // For work on a GPU stream: a wait without a limit holds up the current stream, not the host.
  virtual bool is_stream_ordered() const { return false; }
  virtual void wait_on_stream(Tensors) {}
  virtual void trace_wait_on_stream() {}
  virtual std::optional<int> source() const { return std::nullopt; }
};

// A call in flight, of any kind and on any backend. Thread-safe.
class Request final : public std::enable_shared_from_this<Request> {
 public:
  Request(std::shared_ptr<Group> group, std::unique_ptr<Operation> operation)
      : group_(std::move(group)), operation_(std::move(operation)) {}

  // Ends when all `parts` have. If they succeed, `finish` runs first, on the thread that notices.
  static std::shared_ptr<Request> all_of(std::shared_ptr<Group> group,
                                         std::vector<std::shared_ptr<Request>> parts,
                                         std::function<void()> finish = nullptr);

  // Whether it has ended, well or badly. Never blocks, and never throws the call's failure.
  bool test();
  // Throws the call's failure. Returns false if `limit` passes first.
  bool wait(std::optional<Seconds> limit = std::nullopt, Tensors tensors = Tensors::Release);
  // For the trace: from now until the request ends, the program waits by means of its own.
  void trace_wait();
  // `test`, for a caller that needs the result but must not wait for a peer's program. It runs a
  // small collective here, which saves two hand-offs, if all ranks turn out to be ready for it.
  // Otherwise a worker takes it up at once, as those peers may now be waiting.
  bool finish_if_brief();
  // One rank cannot withdraw a call alone, so this fails the group unless the request has ended.
  void cancel(const std::string& reason);
  // Runs `callback` when the request has ended: here and now if it already has. For a callback
  // that takes a turn in a queue, it returns the request of that turn.
  std::shared_ptr<Request> on_done(Callback callback);
  // The watchdog fails the group unless the request ends within `limit`.
  void set_deadline(Seconds limit) { operation_->set_deadline(*this, limit); }
  bool is_stream_ordered() const { return operation_->is_stream_ordered(); }
  // For a completed receive, the rank that sent it.
  std::optional<int> source() const { return operation_->source(); }

  // The rest is for operations.
  Group& group() const { return *group_; }
  Operation& operation() const { return *operation_; }
  bool is_done() const { return done_.load(std::memory_order_acquire); }
  void succeed() { end(State::Succeeded, nullptr); }
  void fail(std::exception_ptr error) { end(State::Failed, std::move(error)); }
  // Because the group has failed or closed.
  void abandon() { end(State::Abandoned, nullptr); }

 private:
  friend class Operation;
  enum class State : uint8_t { Pending, Succeeded, Failed, Abandoned };

  void end(State state, std::exception_ptr error);

  const std::shared_ptr<Group> group_;
  const std::unique_ptr<Operation> operation_;
  std::atomic<bool> done_ = false;

  SpinLock mutex_;  // guards what follows, until the request is done
  State state_ = State::Pending;
  std::exception_ptr error_;
  std::shared_ptr<void> pending_;  // tells the watchdog that a deadline still holds
  std::vector<std::function<void()>> callbacks_;
  std::unique_ptr<CallRecorder::Entry> traced_wait_;
};

}  // namespace mixcomm
