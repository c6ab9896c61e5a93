#include "runtime/request.h"

#include <algorithm>

#include "core/worker_pool.h"

namespace mixcomm {
namespace {

using Requests = std::vector<std::shared_ptr<Request>>;

class AllOf final : public Operation {
 public:
  AllOf(Requests parts, std::function<void()> finish)
      : parts_(std::move(parts)), finish_(std::move(finish)) {}

  void test(Request& request) override {
    if (std::ranges::all_of(parts_, &Request::test)) conclude(request);
  }

  void wait(Request& request, const Deadline& deadline) override {
    for (const auto& part : parts_) {
      if (!part->is_done()) part->operation().wait(*part, deadline);
      if (!part->is_done()) return;
    }
    conclude(request);
  }

  void cancel(Request& request) override {
    for (const auto& part : parts_) {
      if (!part->is_done()) part->operation().cancel(*part);
    }
    request.abandon();
  }

  // From the back, so that a series of collectives takes one turn, behind the last of them.
  std::shared_ptr<Request> on_done(Request& request, Callback callback) override {
    const auto pending = std::find_if_not(parts_.rbegin(), parts_.rend(),
                                          [](const auto& part) { return part->is_done(); });
    if (pending == parts_.rend()) {
      conclude(request);
      callback.run();
      return nullptr;
    }
    const auto again = [self = request.shared_from_this(), callback] { self->on_done(callback); };
    return (*pending)->on_done({again, callback.on_overtaken});
  }

  void set_deadline(Request&, Seconds limit) override {
    for (const auto& part : parts_) part->set_deadline(limit);
  }

  bool is_stream_ordered() const override {
    return std::ranges::any_of(parts_, &Request::is_stream_ordered);
  }
  void wait_on_stream(Tensors tensors) override {
    for (const auto& part : parts_) part->wait(std::nullopt, tensors);
  }
  void trace_wait_on_stream() override {
    for (const auto& part : parts_) part->trace_wait();
  }
  std::optional<int> source() const override {
    return parts_.empty() ? std::nullopt : parts_.front()->source();
  }

 private:
  void conclude(Request& request) {
    std::lock_guard lock(mutex_);
    if (request.is_done()) return;
    try {
      for (const auto& part : parts_) part->wait();
      if (const auto finish = std::exchange(finish_, nullptr)) finish();
      request.succeed();
    } catch (const Interrupt&) {
      request.group().abort("was interrupted as a call ended");
      request.abandon();
      throw;
    } catch (...) {
      request.fail(std::current_exception());
    }
  }

  const Requests parts_;
  std::function<void()> finish_;
  std::recursive_mutex mutex_;  // A signal handler may ask while `finish_` runs.
};

}  // namespace

std::shared_ptr<Request> Operation::on_done(Request& request, Callback callback) {
  std::unique_lock lock(request.mutex_);
  if (request.is_done()) {
    lock.unlock();
    callback.run();
    return nullptr;
  }
  request.callbacks_.push_back(std::move(callback.run));
  // A callback counts as asking, so that a peer that has left does not keep it from running.
  ProgressThread::with_gil().add([weak = request.weak_from_this()]() -> std::optional<Seconds> {
    const auto self = weak.lock();
    return !self || self->test() ? std::nullopt : std::optional(kCheckInterval);
  });
  return nullptr;
}

void Operation::set_deadline(Request& request, Seconds limit) {
  std::lock_guard lock(request.mutex_);
  if (request.is_done()) return;
  if (!request.pending_) request.pending_ = std::make_shared<bool>();
  request.group().watchdog().add_deadline(limit, request.pending_);
}

std::shared_ptr<Request> Request::all_of(std::shared_ptr<Group> group, Requests parts,
                                         std::function<void()> finish) {
  if (parts.size() == 1 && !finish) return parts.front();
  return std::make_shared<Request>(std::move(group),
                                   std::make_unique<AllOf>(std::move(parts), std::move(finish)));
}

bool Request::test() {
  group_->refuse_forked_child();
  if (!is_done()) operation_->test(*this);
  return is_done();
}

bool Request::finish_if_brief() {
  group_->refuse_forked_child();
  if (!is_done()) operation_->finish_if_brief(*this);
  return test();
}

bool Request::wait(std::optional<Seconds> limit, Tensors tensors) {
  group_->refuse_forked_child();
  group_->waits().note_caller();
  if (!is_done() && !limit && operation_->is_stream_ordered()) {
    operation_->wait_on_stream(tensors);
    if (!is_done() && !(group_->failed() && test())) return true;
  }
  try {
    if (!is_done()) operation_->wait(*this, Deadline(limit));
  } catch (const std::exception& error) {
    // Even if this request has ended meanwhile: the program will not learn that it has.
    const std::string reason = std::string("was interrupted in a wait: ") + error.what();
    group_->abort(reason);
    cancel(reason);
    throw;
  }
  if (!is_done()) return false;
  if (state_ == State::Failed) std::rethrow_exception(error_);
  if (state_ == State::Succeeded) return true;
  group_->check();
  throw Failed({Failure::Cause::Other, {group_->world_rank()}, "the communicator is closed"});
}

void Request::trace_wait() {
  if (is_done() || !group_->recorder().traces_waits_here()) return;
  if (is_stream_ordered()) return operation_->trace_wait_on_stream();
  std::lock_guard lock(mutex_);
  if (is_done() || traced_wait_) return;
  if (auto entry = group_->recorder().begin_wait()) {
    traced_wait_ = std::make_unique<CallRecorder::Entry>(std::move(*entry));
  }
}

void Request::cancel(const std::string& reason) {
  group_->refuse_forked_child();
  if (is_done()) return;
  group_->abort(reason);
  operation_->cancel(*this);
}

std::shared_ptr<Request> Request::on_done(Callback callback) {
  group_->refuse_forked_child();
  if (!is_done()) return operation_->on_done(*this, std::move(callback));
  callback.run();
  return nullptr;
}

void Request::end(State state, std::exception_ptr error) {
  std::unique_lock lock(mutex_);
  if (is_done()) return;
  state_ = state;
  error_ = std::move(error);
  pending_.reset();
  if (const auto wait = std::move(traced_wait_)) {
    wait->end(state == State::Succeeded ? Record::Outcome::Done : Record::Outcome::Failed);
  }
  const auto callbacks = std::move(callbacks_);
  done_.store(true, std::memory_order_release);
  lock.unlock();
  for (const auto& callback : callbacks) WorkerPool::instance().post(callback);
}

}  // namespace mixcomm
