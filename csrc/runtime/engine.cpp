#include "runtime/engine.h"

#include "control/agreement.h"

namespace mixcomm {
namespace {

// Whether the call takes less time than handing it to a worker, once all ranks are in it.
bool is_brief(const Call& call) {
  const size_t count =
      call.recv_counts.empty() ? call.signature.count : std::max(call.in->count, call.out->count);
  return count * call.signature.dtype.size() <= kBriefBytes;
}

Queue::Kind kind_of(const Backend& backend) {
  return backend.is_library() ? Queue::Kind::Python : Queue::Kind::Native;
}

}  // namespace

void Engine::adopt(std::shared_ptr<Backend> backend) {
  std::lock_guard lock(backends_mutex_);
  backends_.push_back(std::move(backend));
}

std::vector<std::shared_ptr<Backend>> Engine::backends() {
  std::lock_guard lock(backends_mutex_);
  return backends_;
}

void Engine::refuse_if_unusable() {
  // A task that was queued before `close` may still make its calls.
  if (!group_->is_closed_to_calls() || group_->inherited_by_fork() || !queue_->is_in_task_here()) {
    group_->refuse_if_unusable();
  }
}

template <class Body>
void Engine::as_collective(Call& call, const Body& body) {
  group_->enter(call.signature);
  if (CallRecorder& recorder = group_->recorder(); recorder.is_on()) entry_ = recorder.begin(call);
  const auto end = [this](Record::Outcome outcome) {
    group_->waits().end_collective();
    if (entry_) take_entry()->end(outcome);
  };
  try {
    if (checking_ && backend_info(call.signature.backend).is_library) {
      await_agreement(*group_, call);
    }
    body();
  } catch (const Failed&) {
    end(Record::Outcome::Failed);
    throw;
  } catch (const std::exception& error) {
    group_->abort("broke off " + call.signature.describe() + ": " + error.what());
    end(Record::Outcome::Failed);
    throw;
  }
  end(Record::Outcome::Done);
}

void Engine::run(Call& call, Backend& backend) {
  refuse_if_unusable();
  queue_->run([&] { execute(call, backend); }, kind_of(backend));
}

std::shared_ptr<Request> Engine::submit(Call call, Backend& backend) {
  refuse_if_unusable();
  std::function<bool()> peers_are_ready;
  if (is_brief(call)) peers_are_ready = [&backend] { return backend.peers_are_ready(); };
  return queue_->submit([self = shared_from_this(), &backend,
                         call = std::move(call)]() mutable { self->execute(call, backend); },
                        kind_of(backend), std::move(peers_are_ready));
}

void Engine::run(Call call, const std::function<void()>& body, Queue::Kind kind) {
  refuse_if_unusable();
  queue_->run([&] { as_collective(call, body); }, kind);
}

std::shared_ptr<Request> Engine::submit(Call call, std::function<void()> body) {
  refuse_if_unusable();
  return queue_->submit([self = shared_from_this(), call = std::move(call),
                         body = std::move(body)]() mutable { self->as_collective(call, body); },
                        Queue::Kind::Python);
}

void Engine::perform(Call& call, Backend& backend) {
  if (!queue_->is_running_here()) throw std::logic_error("it is not this call's turn");
  call.signature = group_->history().last();
  move_data(call, backend);
}

void Engine::reject(Op op) {
  if (group_->inherited_by_fork() || group_->failed()) return;
  // Then no later call could be paired with the peers'.
  if (group_->is_closed_to_calls() && !queue_->is_in_task_here()) return;
  ++rejections_;
  const auto hold_place = [group = group_, op] {
    if (group->failed()) return;
    Call call;
    call.signature = {.dtype = {}, .op = op, .rejected = true};
    group->enter(call.signature);
    if (auto entry = group->recorder().begin(call)) entry->end(Record::Outcome::Rejected);
  };
  try {
    if (!queue_->try_run(hold_place, Queue::Kind::Native)) {
      queue_->submit(hold_place, Queue::Kind::Native);
    }
  } catch (const std::exception& error) {
    group_->abort("could not keep the place of a refused " + name_in(kOpNames, op) + ": " +
                  error.what());
  }
}

void Engine::execute(Call& call, Backend& backend) {
  call.signature.backend = backend.id();
  as_collective(call, [&] { move_data(call, backend); });
}

// Strides and overlaps are dealt with here, when the call's turn has come, since an earlier call
// may still have been writing the same tensor when it was issued.
void Engine::move_data(const Call& call, Backend& backend) {
  if (!call.fused.empty()) return reduce_fused(call, backend);
  const Op op = call.signature.op;
  const bool one_tensor = op == Op::AllReduce || op == Op::Reduce;
  Flat in, out;
  if (call.in) {
    const bool clobbered =
        !one_tensor && call.out && call.out->is_flat() && call.in->overlaps(*call.out) &&
        !(backend.works_in_place(op) && call.is_in_place(group_->rank(), group_->size()));
    in = Flat::for_reading(*call.in, clobbered);
  }
  if (call.out && !one_tensor) out = Flat::for_writing(*call.out);
  const Flat& result = one_tensor ? in : out;
  backend.run({call, call.out ? result.data() : nullptr, in.data()});
  if (call.out) result.write_back(*call.out);
  backend.count(call);
}

void Engine::reduce_fused(const Call& call, Backend& backend) {
  Buffer bucket;
  bucket.count = call.signature.count;
  bucket.dtype = call.signature.dtype;
  bucket_.resize(std::max(bucket_.size(), bucket.bytes()));
  std::byte* at = bucket.data = bucket_.data();
  for (const Buffer& tensor : call.fused) tensor.pack(std::exchange(at, at + tensor.bytes()));
  move_data({call.signature, bucket, bucket, {}, {}, {}}, backend);
  at = bucket.data;
  for (const Buffer& tensor : call.fused) tensor.unpack(std::exchange(at, at + tensor.bytes()));
}

bool Engine::is_idle() {
  if (group_->inherited_by_fork()) return true;
  bool idle = false;
  // In a turn, since a backend's state is that of its last collective.
  queue_->try_run([&] { idle = std::ranges::all_of(backends(), &Backend::is_idle); },
                  Queue::Kind::Inline, Queue::Counted::No);
  return idle;
}

void Engine::close(const std::function<void()>& before_leaving) {
  if (group_->inherited_by_fork()) return;
  if (queue_->is_running_here()) throw std::logic_error("a call cannot wait for its own end");
  if (!group_->close_to_calls()) return;
  // Then this is a signal handler, and the call that it interrupted will raise any failure.
  const bool is_nested = group_->waits().is_blocked_here();
  group_->deadlock_detector().enable();
  std::exception_ptr interruption;
  try {
    queue_->run([&] { finish_calls(); }, Queue::Kind::Inline);
  } catch (const Failed&) {
    // The group holds it.
  } catch (const std::exception& error) {
    group_->abort(std::string("broke off closing: ") + error.what());
    interruption = std::current_exception();
  }
  const std::optional<Failed> failure = group_->failure().unseen();
  try {
    if (before_leaving) before_leaving();
  } catch (const Interrupt&) {
    interruption = std::current_exception();
  }
  group_->leave();
  queue_->drain_after_failure();
  for (const auto& backend : backends()) backend->stop();
  bucket_ = std::vector<std::byte>();
  if (interruption) std::rethrow_exception(interruption);
  if (failure && !is_nested) throw *failure;
}

void Engine::finish_calls() {
  for (const auto& backend : backends()) backend->stop_receiving();
  group_->membership().announce_closing();
  for (const auto& backend : backends()) backend->flush();
  group_->flow().await_receipts();
}

}  // namespace mixcomm
