#include "runtime/engine.h"

#include "control/agreement.h"
#include "core/parts.h"

namespace mixcomm {
namespace {

// Whether the input may stay where it is although the output overlaps it.
bool is_in_place(const Call& call, int rank, int size) {
  const Signature& signature = call.signature;
  const std::byte *in = call.in->data, *out = call.out->data;
  switch (signature.op) {
    case Op::AllGather:
    case Op::Gather:
      return in == out + Parts(call.counts, signature, size)[rank].offset;
    case Op::ReduceScatter:
    case Op::Scatter:
      return out == in + Parts(call.counts, signature, size)[rank].offset;
    default:
      return in == out && call.counts.empty();
  }
}

}  // namespace

class Engine::TaskWork final : public Work {
 public:
  struct Outcome {
    bool succeeded = false;
    std::optional<Failed> refusal;
  };

  TaskWork(std::shared_ptr<Engine> engine, std::shared_ptr<Queue::Task> task,
           std::shared_ptr<Outcome> outcome)
      : engine_(std::move(engine)), task_(std::move(task)), outcome_(std::move(outcome)) {}

  bool is_completed() override {
    engine_->group_->refuse_forked_child();
    return task_->done;
  }

  bool wait(std::optional<Seconds> limit) override {
    Group& group = *engine_->group_;
    group.refuse_forked_child();
    group.note_caller();
    const Deadline deadline(limit);
    const auto over = [&] {
      // A task that we start here could not be left running at the deadline.
      if (!limit && !task_->done) engine_->queue_.help(*task_);
      return task_->done || deadline.passed();
    };
    try {
      // As if oversubscribed: the worker needs a core more than this thread does.
      wait_until(over, engine_->queue_.bell(), true, [] {});
    } catch (const std::exception& error) {
      group.abort("broke off a wait: " + describe_error(error));
      wait_for_the_end();
      throw;
    }
    if (!task_->done) return false;
    if (outcome_->refusal) throw *outcome_->refusal;
    if (!outcome_->succeeded) group.raise();
    return true;
  }

  void then(std::function<void()> callback) override {
    engine_->queue_.then(*task_, std::move(callback));
  }

 private:
  // The group has failed, so this is brief. Afterwards the caller's memory is left alone.
  void wait_for_the_end() {
    Queue& sequencer = engine_->queue_;
    while (!sequencer.bell().sleep_unless([&] { return task_->done.load(); }, kCheckInterval)) {
      sequencer.help(*task_);
      if (sequencer.is_running_here()) return;
    }
  }

  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Queue::Task> task_;
  std::shared_ptr<Outcome> outcome_;
};

void Engine::adopt(std::shared_ptr<Backend> backend) {
  std::lock_guard lock(backends_mutex_);
  backends_.push_back(std::move(backend));
}

std::vector<std::shared_ptr<Backend>> Engine::backends() {
  std::lock_guard lock(backends_mutex_);
  return backends_;
}

std::shared_ptr<Engine::TaskWork> Engine::enqueue(std::function<void()> body, bool is_callback) {
  auto outcome = std::make_shared<TaskWork::Outcome>();
  auto noted = [outcome, body = std::move(body)] {
    try {
      body();
      outcome->succeeded = true;
    } catch (const Failed& failed) {
      outcome->refusal = failed;
    }
  };
  auto task = queue_.submit(std::move(noted), is_callback);
  return std::make_shared<TaskWork>(shared_from_this(), std::move(task), std::move(outcome));
}

template <class Body>
void Engine::in_turn(const Body& body) {
  if (const Queue::Turn turn(queue_); turn) return body();
  if (queue_.is_running_here()) {
    throw std::runtime_error("a signal handler cannot wait for the communicator it interrupted");
  }
  enqueue(body)->wait(std::nullopt);
}

template <class Body>
void Engine::as_collective(Call& call, const Body& body) {
  group_->enter(call.signature);
  if (CallRecorder& recorder = group_->recorder(); recorder.is_on()) entry_ = recorder.begin(call);
  const auto end = [this](Record::Outcome outcome) {
    group_->exit();
    if (entry_) take_entry()->end(outcome);
  };
  try {
    if (checking_ && call.signature.backend > BackendId::Tcp) await_agreement(*group_, call);
    body();
  } catch (const Failed&) {
    end(Record::Outcome::Failed);
    throw;
  } catch (const std::exception& error) {
    group_->abort("broke off " + call.signature.describe() + ": " + describe_error(error));
    end(Record::Outcome::Failed);
    throw;
  }
  end(Record::Outcome::Done);
}

void Engine::run(Call& call, Backend& backend) {
  group_->refuse_if_unusable();
  in_turn([&] { execute(call, backend); });
}

std::shared_ptr<Work> Engine::submit(Call call, Backend& backend) {
  group_->refuse_if_unusable();
  return enqueue([this, &backend, call = std::move(call)]() mutable { execute(call, backend); });
}

void Engine::run(Call call, const std::function<void()>& body) {
  group_->refuse_if_unusable();
  in_turn([&] { as_collective(call, body); });
}

std::shared_ptr<Work> Engine::submit(Call call, std::function<void()> body) {
  group_->refuse_if_unusable();
  return enqueue([this, call = std::move(call), body = std::move(body)]() mutable {
    as_collective(call, body);
  });
}

std::shared_ptr<Work> Engine::submit_callback(std::function<void()> callback) {
  group_->refuse_if_unusable();
  return enqueue(std::move(callback), true);
}

void Engine::perform(Call& call, Backend& backend) {
  if (!queue_.is_running_here()) throw std::logic_error("it is not this call's turn");
  call.signature = group_->current_call();
  move_data(call, backend);
}

void Engine::reject(Op op) {
  if (group_->inherited_by_fork()) return;
  const auto hold_place = [this, op] {
    if (group_->failed()) return;
    Call call;
    call.signature = {.dtype = {}, .op = op, .rejected = true};
    group_->enter(call.signature);
    if (auto entry = group_->recorder().begin(call)) entry->end(Record::Outcome::Rejected);
  };
  if (const Queue::Turn turn(queue_); turn) return hold_place();
  enqueue(hold_place);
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
        !(backend.works_in_place(op) && is_in_place(call, group_->rank(), group_->size()));
    in = Flat::for_reading(*call.in, clobbered);
  }
  if (call.out && !one_tensor) out = Flat::for_writing(*call.out);
  const Flat& result = one_tensor ? in : out;
  backend.run({call, call.out ? result.data() : nullptr, in.data()});
  if (call.out) result.write_back(*call.out);
  backend.count(op, std::max(call.in ? call.in->bytes() : 0, call.out ? call.out->bytes() : 0));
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
  const Queue::Turn turn(queue_);
  return turn && std::ranges::all_of(backends(), &Backend::is_idle);
}

void Engine::close() {
  if (group_->inherited_by_fork()) return;
  if (queue_.is_running_here()) return group_->abort("closed the communicator during a call");
  if (!group_->begin_closing()) return;
  std::exception_ptr interruption;
  try {
    in_turn([&] {
      for (const auto& backend : backends()) backend->stop_receiving();
      group_->announce_closing();
      for (const auto& backend : backends()) backend->flush();
    });
  } catch (const Failed&) {
    // The group holds it.
  } catch (const std::exception& error) {
    group_->abort("broke off closing: " + describe_error(error));
    interruption = std::current_exception();
  }
  const std::optional<Failed> failure = group_->unseen_failure();
  group_->leave();
  queue_.stop();
  for (const auto& backend : backends()) backend->stop();
  bucket_ = std::vector<std::byte>();
  if (interruption) std::rethrow_exception(interruption);
  if (failure) throw *failure;
}

}  // namespace mixcomm
