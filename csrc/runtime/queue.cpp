#include "runtime/queue.h"

#include <utility>

namespace mixcomm {

class Queue::Entry final : public Operation {
 public:
  Entry(std::shared_ptr<Queue> queue, std::function<void()> body, Kind kind)
      : body(std::move(body)), kind(kind), queue_(std::move(queue)) {}
  static Entry& of(const Request& request) { return static_cast<Entry&>(request.operation()); }

  void test(Request&) override {
    if (peers_are_ready) queue_->end_delay();
    queue_->expedite();
  }

  void wait(Request& request, const Deadline& deadline) override {
    std::optional<Waits::OnQueue> blocked;
    if (!deadline.is_set()) {
      queue_->refuse_reentrant_wait();
      blocked.emplace(request.group().waits());
    }
    const auto over = [&] {
      // A call that is started here could not be left running at the deadline.
      while (blocked && !request.is_done() && queue_->run_next(true)) {
      }
      return request.is_done() || deadline.passed();
    };
    if (!blocked) test(request);
    // As if oversubscribed: the worker needs a core more than this thread does.
    wait_until(over, queue_->bell_, true, [&] { test(request); });
  }

  void finish_if_brief(Request& request) override {
    if (peers_are_ready) queue_->run_if_peers_are_ready(request);
  }

  void cancel(Request& request) override {
    while (!queue_->is_running_here() && !request.is_done()) {
      test(request);
      queue_->bell_.sleep_unless([&] { return request.is_done(); }, kCheckInterval);
    }
  }

  std::shared_ptr<Request> on_done(Request& request, Callback callback) override {
    if (!queue_->is_in_task_here()) return queue_->submit_callback(std::move(callback));
    // The task may wait for this callback, which therefore cannot queue behind it.
    wait(request, Deadline(std::nullopt));
    callback.run();
    return nullptr;
  }
  void set_deadline(Request& request, Seconds limit) override {
    Operation::set_deadline(request, limit);
    test(request);
  }

  std::function<void()> body;
  std::function<bool()> peers_are_ready;
  const Kind kind;
  std::optional<Origin> origin;  // if calls are being recorded

 private:
  const std::shared_ptr<Queue> queue_;
};

std::shared_ptr<Queue> Queue::create(std::shared_ptr<Group> group) {
  auto queue = make_fork_safe<Queue>(std::move(group));
  const auto serve = [weak = std::weak_ptr(queue)] {
    const std::shared_ptr<Queue> self = weak.lock();
    while (self && self->run_next(false)) {
    }
  };
  const auto tell_peers = [weak = std::weak_ptr(queue)] {
    const std::shared_ptr<Queue> self = weak.lock();
    if (self && !self->is_idle()) self->group_->deferred_calls().add(self->job_);
  };
  queue->job_ = std::make_shared<Job>(serve, tell_peers);
  return queue;
}

std::shared_ptr<Request> Queue::submit(std::function<void()> body, Kind kind,
                                       std::function<bool()> peers_are_ready) {
  const std::shared_ptr<Request> request = make_request(std::move(body), kind, true);
  Entry::of(*request).peers_are_ready = std::move(peers_are_ready);
  issue(request);
  return request;
}

void Queue::run_behind_others(std::function<void()> body, Kind kind) {
  const CallRecorder::Waiting waiting(group_->recorder());
  const std::shared_ptr<Request> request = make_request(std::move(body), kind, false);
  issue(request);
  request->wait();
}

void Queue::issue(const std::shared_ptr<Request>& request) {
  std::unique_lock lock(mutex_);
  if (in_task_here()) {
    lock.unlock();
    Entry& entry = Entry::of(*request);
    entry.origin.reset();  // It runs at once, as part of the task.
    return run_entry(*request, *try_take_turn(entry.kind, Counted::Yes));
  }
  if (!last_callbacks_.empty()) {
    lock.unlock();
    tell_overtaken_callbacks();
    lock.lock();
  }
  enqueue(request);
  note_place();
}

void Queue::drain() {
  if (is_idle() || is_in_task_here()) return;
  const CallRecorder::Waiting waiting(group_->recorder());
  const std::shared_ptr<Request> last = make_request([] {}, Kind::Native, false);
  std::unique_lock lock(mutex_);
  enqueue(last);
  lock.unlock();
  last->wait();
}

void Queue::drain_after_failure() {
  while (!bell_.sleep_unless([&] { return is_idle(); }, kCheckInterval)) expedite();
}

bool Queue::is_idle() const {
  std::lock_guard lock(mutex_);
  return !turn_.taken && waiting_.empty();
}

bool Queue::is_running_here() const {
  std::lock_guard lock(mutex_);
  return turn_.thread == std::this_thread::get_id();
}

bool Queue::is_in_task_here() const {
  std::lock_guard lock(mutex_);
  return in_task_here();
}

void Queue::set_delay(Seconds delay) {
  std::lock_guard lock(mutex_);
  delay_ = delay;
}

void Queue::mark_rest_of_callback_late() {
  std::lock_guard lock(mutex_);
  if (in_task_here()) turn_.is_late = true;
}

std::optional<Queue::Turn> Queue::try_take_turn(Kind kind, Counted counted) {
  const bool may_run = may_run_here(kind);
  std::unique_lock lock(mutex_);
  if (!in_task_here() && (!may_run || turn_.taken || !waiting_.empty())) return std::nullopt;
  if (counted == Counted::No) return take_turn(kind);
  if (turn_.is_late) {
    lock.unlock();
    refuse_late_call();
  }
  note_place();
  return take_turn(kind);
}

Queue::Turn Queue::take_turn(Kind kind) {
  const bool may_migrate = kind == Kind::Native && !turn_.taken;
  const auto thread = may_migrate ? std::thread::id() : std::this_thread::get_id();
  return std::exchange(turn_, {true, thread, kind == Kind::Task});
}

void Queue::refuse_late_call() {
  group_->abort(
      "made a collective from a future's callback that was added after the group's next call, "
      "so ranks could order the two differently: add the callback before that call");
  group_->raise();
}

void Queue::release_turn(const Turn& outer) {
  std::lock_guard lock(mutex_);
  turn_ = outer;
  if (!outer.taken && !waiting_.empty()) post_job();
}

void Queue::refuse_reentrant_wait() const {
  if (is_running_here() && !is_in_task_here()) {
    throw std::runtime_error(
        "this thread is within a call on the communicator, and so cannot wait for another");
  }
}

std::shared_ptr<Request> Queue::make_request(std::function<void()> body, Kind kind, bool is_async) {
  auto entry = std::make_unique<Entry>(shared_from_this(), std::move(body), kind);
  if (group_->recorder().is_on()) entry->origin.emplace(Origin::here()).is_async |= is_async;
  return std::make_shared<Request>(group_, std::move(entry));
}

// The mutex is held.
void Queue::enqueue(const std::shared_ptr<Request>& request) {
  const Seconds delay =
      std::max(delay_, Entry::of(*request).peers_are_ready ? kBriefDelay : Seconds());
  const auto due = delay > Seconds() ? from_now(delay) : Clock::time_point();
  due_ = waiting_.empty() ? due : std::min(due_, due);
  // First, so that nothing can fail once the call has its place.
  if (!turn_.taken) post_job();
  waiting_.push_back(request);
}

std::shared_ptr<Request> Queue::submit_callback(Callback callback) {
  const auto kept = std::make_shared<Callback>(std::move(callback));
  const std::shared_ptr<Request> request = make_request([kept] { kept->run(); }, Kind::Task, true);
  std::unique_lock lock(mutex_);
  std::erase_if(last_callbacks_, [](const auto& earlier) { return earlier.expired(); });
  if (kept->on_overtaken) last_callbacks_.push_back(kept);
  enqueue(request);
  lock.unlock();
  expedite();  // The program may wait for the callback by means that we do not see.
  return request;
}

void Queue::tell_overtaken_callbacks() {
  std::unique_lock lock(mutex_);
  const auto callbacks = std::exchange(last_callbacks_, {});
  lock.unlock();
  for (const auto& weak : callbacks) {
    if (const auto callback = weak.lock()) callback->on_overtaken();
  }
}

void Queue::run_entry(Request& request, const Turn& outer) {
  Entry& entry = Entry::of(request);
  // The request ends within the turn, so that it has ended for whatever runs next.
  const auto run_body = [&] {
    struct Ring {
      Doorbell& bell;
      ~Ring() { bell.ring(); }
    } ring{bell_};
    try {
      std::exchange(entry.body, nullptr)();  // This lets go of the tensors.
      request.succeed();
    } catch (const Interrupt&) {
      group_->abort("was interrupted in a call");
      request.abandon();
      throw;
    } catch (...) {
      request.fail(std::current_exception());
    }
  };
  std::optional<Origin::Scope> origin;
  if (entry.origin) origin.emplace(*entry.origin);
  run_in_turn(run_body, entry.kind, outer);
}

// `awaited`: on a thread that waits for an entry, and not on a worker. Returns whether to go on.
bool Queue::run_next(bool awaited) {
  std::unique_lock lock(mutex_);
  if ((turn_.taken && !in_task_here()) || waiting_.empty()) return false;
  const std::shared_ptr<Request> request = waiting_.front();
  const Kind kind = Entry::of(*request).kind;
  if (kind != Kind::Native && awaited && !turn_.taken) {
    lock.unlock();
    const bool may_run = may_run_here(kind);
    lock.lock();
    if (turn_.taken || waiting_.empty() || waiting_.front() != request) return !turn_.taken;
    if (!may_run) {
      due_ = {};
      post_job();
      return false;
    }
  }
  if (!awaited && due_ > Clock::now()) return post_job(), false;
  pop_next();
  const Turn outer = take_turn(kind);
  lock.unlock();
  run_entry(*request, outer);
  return true;
}

void Queue::run_if_peers_are_ready(Request& request) {
  Entry& entry = Entry::of(request);
  std::unique_lock lock(mutex_);
  if (turn_.taken || waiting_.empty() || waiting_.front().get() != &request) return;
  due_ = {};
  const Turn outer = take_turn(entry.kind);
  lock.unlock();
  if (!entry.peers_are_ready()) return release_turn(outer);
  lock.lock();
  pop_next();
  lock.unlock();
  run_entry(request, outer);
}

// The mutex is held.
void Queue::pop_next() {
  waiting_.pop_front();
  if (waiting_.empty()) is_urgent_ = false;
}

void Queue::post_job() {
  WorkerPool::instance().post(job_, due_);
  if (is_urgent_) WorkerPool::instance().expedite(job_);
}

void Queue::end_delay() {
  std::lock_guard lock(mutex_);
  if (std::exchange(due_, {}) != Clock::time_point() && !waiting_.empty() && !turn_.taken)
    post_job();
}

void Queue::expedite() {
  std::unique_lock lock(mutex_);
  if (waiting_.empty()) return;
  is_urgent_ = true;
  lock.unlock();
  WorkerPool::instance().expedite(job_);
}

}  // namespace mixcomm
