#include "runtime/engine.h"

namespace mixcomm {
namespace {

// Whether the input may stay where it is although the output overlaps it.
bool is_in_place(const Call& call, int rank, int size) {
  const Signature& signature = call.signature;
  const std::byte *in = call.in->data, *out = call.out->data;
  switch (signature.op) {
    case Op::AllGather:
    case Op::Gather:
      return in == out + Parts(call.counts, signature, size).offset(rank);
    case Op::ReduceScatter:
    case Op::Scatter:
      return out == in + Parts(call.counts, signature, size).offset(rank);
    default:
      return in == out && call.counts.empty();
  }
}

}  // namespace

class Engine::TaskWork final : public Work {
 public:
  TaskWork(std::shared_ptr<Engine> engine, std::shared_ptr<Sequencer::Task> task)
      : engine_(std::move(engine)), task_(std::move(task)) {}

  bool is_completed() override {
    engine_->group_->refuse_forked_child();
    return task_->done;
  }
  bool wait(std::optional<Seconds> limit) override {
    engine_->group_->refuse_forked_child();
    return engine_->wait(*task_, limit);
  }

 private:
  std::shared_ptr<Engine> engine_;
  std::shared_ptr<Sequencer::Task> task_;
};

void Engine::adopt(std::shared_ptr<Backend> backend) { backends_.push_back(std::move(backend)); }

template <class Body>
void Engine::in_turn(const Body& body) {
  if (const Sequencer::Turn turn(sequencer_); turn) return body();
  if (sequencer_.is_running_here()) {
    throw std::runtime_error("a signal handler cannot wait for the communicator it interrupted");
  }
  const auto task = sequencer_.submit(body);
  try {
    wait(*task, std::nullopt);
  } catch (...) {
    // `body` refers to our caller's stack. The group has failed, so the task ends soon.
    while (!sequencer_.bell().sleep_unless([&] { return task->done.load(); }, kNap)) {
      sequencer_.help(*task);
    }
    throw;
  }
}

template <class Body>
void Engine::as_collective(Signature& signature, const Body& body) {
  group_->enter(signature);
  try {
    body();
  } catch (const Failed&) {
    throw;
  } catch (const std::exception& error) {
    group_->abort("broke off " + signature.describe() + ": " + describe_error(error));
    throw;
  }
  group_->exit();
}

void Engine::run(Call& call, Backend& backend) {
  group_->refuse_if_unusable();
  in_turn([&] { execute(call, backend); });
}

std::shared_ptr<Work> Engine::submit(Call call, Backend& backend) {
  group_->refuse_if_unusable();
  auto task = sequencer_.submit(
      [this, &backend, call = std::move(call)]() mutable { execute(call, backend); });
  return std::make_shared<TaskWork>(shared_from_this(), std::move(task));
}

void Engine::run_set_up(Op op, const std::function<void()>& body) {
  group_->refuse_if_unusable();
  Signature signature{.dtype = {}, .op = op};
  in_turn([&] { as_collective(signature, body); });
}

void Engine::reject(Op op) {
  if (group_->inherited_by_fork()) return;
  const auto hold_place = [this, op] {
    Signature signature{.dtype = {}, .op = op, .rejected = true};
    if (!group_->failed()) group_->enter(signature);
  };
  if (const Sequencer::Turn turn(sequencer_); turn) return hold_place();
  sequencer_.submit(hold_place);
}

// Strides and overlaps are dealt with here, when the call's turn has come, since an earlier call
// may still have been writing the same tensor when it was issued.
void Engine::execute(Call& call, Backend& backend) {
  Signature& signature = call.signature;
  signature.backend = backend.id();
  as_collective(signature, [&] {
    const bool one_tensor = signature.op == Op::AllReduce || signature.op == Op::Reduce;
    Flat in, out;
    if (call.in) {
      const bool clobbered = !one_tensor && call.out && call.out->is_flat() &&
                             call.in->overlaps(*call.out) &&
                             !is_in_place(call, group_->rank(), group_->size());
      in = Flat::for_reading(*call.in, clobbered);
    }
    if (call.out && !one_tensor) out = Flat::for_writing(*call.out);
    const Flat& result = one_tensor ? in : out;
    backend.run({call, call.out ? result.data() : nullptr, in.data()});
    if (call.out) result.write_back(*call.out);
    backend.count(signature.op,
                  std::max(call.in ? call.in->bytes() : 0, call.out ? call.out->bytes() : 0));
  });
}

bool Engine::wait(Sequencer::Task& task, std::optional<Seconds> limit) {
  const Deadline deadline(limit);
  const auto over = [&] {
    // A task that we start here could not be left running at the deadline.
    if (!limit && !task.done) sequencer_.help(task);
    return task.done || deadline.passed();
  };
  try {
    // The worker needs a core more than this thread does.
    wait_until(over, sequencer_.bell(), true, [] {});
  } catch (const std::exception& error) {
    group_->abort("broke off a wait: " + describe_error(error));
    throw;
  }
  if (!task.done) return false;
  if (task.error) std::rethrow_exception(task.error);
  return true;
}

bool Engine::is_idle() {
  if (group_->inherited_by_fork()) return true;
  const Sequencer::Turn turn(sequencer_);
  return turn && std::ranges::all_of(backends_, &Backend::is_idle);
}

void Engine::close() {
  if (group_->inherited_by_fork() || !group_->begin_closing()) return;
  if (sequencer_.is_running_here()) return group_->abort("closed the communicator during a call");
  std::exception_ptr interruption;
  try {
    in_turn([&] {
      for (const auto& backend : backends_) backend->flush();
    });
  } catch (const Failed&) {
    // The group holds it.
  } catch (const std::exception& error) {
    group_->abort("broke off closing: " + describe_error(error));
    interruption = std::current_exception();
  }
  const std::optional<Failed> failure = group_->unseen_failure();
  group_->leave();
  sequencer_.stop();
  for (const auto& backend : backends_) backend->stop();
  if (interruption) std::rethrow_exception(interruption);
  if (failure) throw *failure;
}

}  // namespace mixcomm
