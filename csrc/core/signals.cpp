#include "core/signals.h"

#include <alloca.h>
#include <ucontext.h>

#include <csignal>
#include <utility>

#include "core/wait.h"
#include "core/worker_pool.h"

namespace mixcomm {
namespace {

// The stack that an interrupted call may still use. Native calls keep no data there.
constexpr size_t kGapBytes = 256 << 10;
constexpr size_t kEntryBytes = 4 << 10;
// Most checks find no signal, and are over long before this.
constexpr Seconds kMigrateAfter{0.005};

thread_local MigratableCall* running = nullptr;

// Out of line, since the thread may have changed since the caller last looked.
[[gnu::noinline]] MigratableCall* exchange_running(MigratableCall* call) {
  return std::exchange(running, call);
}

// Where handlers begin: on this thread's own stack, as Python requires from 3.14 on. They go on
// downwards from there, as any code would.
[[gnu::noinline]] stack_t stack_beyond_gap() {
  auto* bottom = static_cast<volatile char*>(alloca(kGapBytes + kEntryBytes));
  *bottom = 0;  // Before Linux 4.20, a stack grows only on an access near its pointer.
  volatile uintptr_t address = reinterpret_cast<uintptr_t>(bottom);
  return {reinterpret_cast<void*>(address), 0, kEntryBytes};
}

}  // namespace

SignalHooks signal_hooks;

class MigratableCall::Migration : public std::enable_shared_from_this<Migration> {
 public:
  explicit Migration(MigratableCall& call) : call_(call) {}

  // These two are called on the call's stack, by whichever thread has it.
  void check() {
    if (state_ == State::OnMain) {
      switch_to_handlers();
    } else if (handlers_ended_) {
      swapcontext(&call_context_, &worker_context_);
    }
    rethrow_if_on_main();
  }
  void end() {
    if (state_ == State::OnWorker) swapcontext(&call_context_, &worker_context_);
  }
  void rethrow_if_on_main() {
    if (state_ == State::OnMain && error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  enum class State { OnMain, Suspended, OnWorker, GivenBack };

  void switch_to_handlers() {
    getcontext(&handler_context_);
    handler_context_.uc_stack = stack_beyond_gap();
    handler_context_.uc_link = &call_context_;
    makecontext(
        &handler_context_, [] { exchange_running(nullptr)->migration_->run_handlers(); }, 0);
    swapcontext(&call_context_, &handler_context_);
  }

  // On the main thread, beyond the gap.
  void run_handlers() noexcept {
    handlers_ended_ = false;
    state_ = State::Suspended;
    const auto job = std::make_shared<Job>([self = shared_from_this()] { self->continue_call(); });
    WorkerPool::instance().post(job, from_now(kMigrateAfter));
    try {
      signal_hooks.run_handlers();
    } catch (...) {
      error_ = std::current_exception();
    }
    WorkerPool::instance().withdraw(job);
    handlers_ended_ = true;
    if (State expected = State::Suspended;
        !state_.compare_exchange_strong(expected, State::OnMain)) {
      while (
          !given_back_.sleep_unless([&] { return state_ == State::GivenBack; }, kCheckInterval)) {
      }
      state_ = State::OnMain;
    }
    // The switch back restores a signal mask, which must be the one that the handlers left.
    pthread_sigmask(SIG_BLOCK, nullptr, &call_context_.uc_sigmask);
    exchange_running(&call_);
  }

  void continue_call() {
    State expected = State::Suspended;
    if (!state_.compare_exchange_strong(expected, State::OnWorker)) return;
    exchange_running(&call_);
    swapcontext(&worker_context_, &call_context_);
    exchange_running(nullptr);
    state_ = State::GivenBack;
    given_back_.ring();
  }

  MigratableCall& call_;
  ucontext_t call_context_, handler_context_, worker_context_;
  std::atomic<State> state_ = State::OnMain;
  std::atomic<bool> handlers_ended_ = false;
  std::exception_ptr error_;
  Doorbell given_back_;
};

MigratableCall::MigratableCall() : slot_(&running) { *slot_ = this; }

void MigratableCall::end_migrated() {
  migration_->end();
  *slot_ = nullptr;
  migration_->rethrow_if_on_main();
}

void check_signals() {
  MigratableCall* call = running;
  if (call && !call->migration_ && signal_hooks.has_handlers(SignalHooks::Among::All)) {
    call->migration_ = std::make_shared<MigratableCall::Migration>(*call);
  }
  call && call->migration_ ? call->migration_->check() : signal_hooks.run_handlers();
}

}  // namespace mixcomm
