#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "core/worker_pool.h"
#include "runtime/request.h"

namespace mixcomm {

// Runs calls one at a time, first in, first out: inline on a thread that would otherwise wait,
// which saves two hand-offs, and else on a worker.
//
// A callback takes its turn behind all that was issued before it was added. The calls that it
// makes run at once, so they come before the program's next call on every rank, whether or not the
// callback had to wait there.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  // What a body is, as far as that decides who may run it.
  enum class Kind : uint8_t {
    Native,  // It has no Python frames, so it is a MigratableCall.
    Python,  // A signal handler could not wait for it, so a thread with one uses a worker.
    Task,    // The same, and the calls that it makes on this queue run at once.
    Inline,  // It runs on the calling thread in any case.
  };
  enum class Counted : bool { No, Yes };

  // Tells whether a call took its place before it failed. Calls that other threads issue meanwhile
  // do not count, nor do those of an inner attempt, as from a signal handler.
  class Attempt {
   public:
    explicit Attempt(const Queue& queue) : outer_(std::exchange(attempted_, &queue)) {}
    ~Attempt() { attempted_ = outer_; }
    bool has_place() const { return !attempted_; }

   private:
    const Queue* const outer_;
  };

  static std::shared_ptr<Queue> create(std::shared_ptr<Group> group);
  explicit Queue(std::shared_ptr<Group> group) : group_(std::move(group)) {}

  const std::shared_ptr<Group>& group() const { return group_; }

  // Returns when `body` has run, and throws what it throws.
  template <class Body>
  void run(const Body& body, Kind kind) {
    const Waits::OnQueue blocked(group_->waits());
    while (!try_run(body, kind)) {
      refuse_reentrant_wait();
      if (kind != Kind::Inline) return run_behind_others(std::cref(body), kind);
      drain();
    }
  }
  // The same, unless `body` would have to wait for its turn.
  template <class Body>
  bool try_run(const Body& body, Kind kind, Counted counted = Counted::Yes) {
    const std::optional<Turn> outer = try_take_turn(kind, counted);
    if (outer) run_in_turn(body, kind, *outer);
    return outer.has_value();
  }
  // The request keeps what `body` throws. `peers_are_ready` is for a brief body, and is asked in
  // its turn: see `Request::finish_if_brief`.
  std::shared_ptr<Request> submit(std::function<void()> body, Kind kind,
                                  std::function<bool()> peers_are_ready = nullptr);
  // Waits for all that has been issued.
  void drain();
  // The same, but not interruptible, for a group whose calls now end at once.
  void drain_after_failure();

  bool is_idle() const;
  // Whether this thread is within a body that is not `Native`.
  bool is_running_here() const;
  bool is_in_task_here() const;

  // Workers leave the calls submitted from now on to a waiting thread for this long, unless one
  // behind them is due sooner.
  void set_delay(Seconds delay);
  // For a callback that stands for several, as a torch future's does: those that it has yet to run
  // were added after a later call was issued. Where the callback did not have to wait, they ran
  // after that call. So a collective from them has no common place, and fails the group.
  void mark_rest_of_callback_late();

 private:
  class Entry;

  struct Turn {
    bool taken = false;
    std::thread::id thread = {};  // none for a `Native` body, which may change threads
    bool is_task = false, is_late = false;
  };

  template <class Body>
  void run_in_turn(const Body& body, Kind kind, const Turn& outer) {
    struct Release {
      Queue& queue;
      const Turn& outer;
      ~Release() { queue.release_turn(outer); }
    };
    const auto in_turn = [&] {
      const Release release{*this, outer};
      body();
    };
    kind == Kind::Native && !outer.taken ? MigratableCall::run(in_turn) : in_turn();
  }

  static bool may_run_here(Kind kind) {
    return kind == Kind::Native || kind == Kind::Inline ||
           !signal_hooks.has_handlers(SignalHooks::Among::Usual);
  }
  // These return the turn as it was.
  std::optional<Turn> try_take_turn(Kind kind, Counted counted);
  Turn take_turn(Kind kind);
  [[noreturn]] void refuse_late_call();
  void release_turn(const Turn& outer);
  bool in_task_here() const { return turn_.is_task && turn_.thread == std::this_thread::get_id(); }
  void refuse_reentrant_wait() const;

  std::shared_ptr<Request> make_request(std::function<void()> body, Kind kind, bool is_async);
  void run_behind_others(std::function<void()> body, Kind kind);
  void issue(const std::shared_ptr<Request>& request);
  void enqueue(const std::shared_ptr<Request>& request);
  std::shared_ptr<Request> submit_callback(Callback callback);
  void tell_overtaken_callbacks();
  void run_entry(Request& request, const Turn& outer);
  bool run_next(bool awaited);
  void run_if_peers_are_ready(Request& request);
  void pop_next();
  void post_job();
  void end_delay();
  void expedite();
  void note_place() const {
    if (attempted_ == this) attempted_ = nullptr;
  }

  const std::shared_ptr<Group> group_;
  std::shared_ptr<Job> job_;
  Doorbell bell_;  // rung after each entry
  static inline thread_local const Queue* attempted_ = nullptr;

  mutable SpinLock mutex_;
  Turn turn_;
  std::deque<std::shared_ptr<Request>> waiting_;
  Seconds delay_{};
  Clock::time_point due_;   // when a worker takes up `waiting_`
  bool is_urgent_ = false;  // The program waits for some of `waiting_`, so it is not deferred.
  std::vector<std::weak_ptr<Callback>> last_callbacks_;  // those that no call has come after
};

}  // namespace mixcomm
