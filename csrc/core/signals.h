// Python runs its signal handlers on the main thread, so a waiting call must make room for them.
#pragma once

#include <exception>
#include <memory>

namespace mixcomm {

// What a signal handler has thrown. It goes to the waiting thread, whichever call was running.
class Interrupt : public std::exception {};

// The bindings set these. On any but the main thread they do nothing.
struct SignalHooks {
  enum class Among { Usual, All };  // looking at all takes microseconds

  void (*run_handlers)() = [] {};
  // Whether the program has a handler of its own, which might make calls.
  bool (*has_handlers)(Among) = [](Among) { return false; };
};
extern SignalHooks signal_hooks;

// Runs the pending handlers. No lock may be held: see MigratableCall.
void check_signals();

// A call that goes on while a signal handler interrupts it, so that the handler can wait for it.
//
// A handler would normally run right on top of the call's stack frames. Here it runs beyond a gap.
// If it takes long, a worker continues the call within that gap, and gives it back when either
// has ended. The call must therefore have no Python frames, and keep no
// address of a thread-local variable across `check_signals`.
class MigratableCall {
 public:
  template <class Body>
  static void run(const Body& body) {
    MigratableCall call;
    std::exception_ptr error;
    try {
      body();
    } catch (...) {
      error = std::current_exception();
    }
    call.migration_ ? call.end_migrated() : void(*call.slot_ = nullptr);
    if (error) std::rethrow_exception(error);
  }

 private:
  friend void check_signals();
  class Migration;

  MigratableCall();
  void end_migrated();

  MigratableCall** const slot_;           // where the thread that began it looks for it
  std::shared_ptr<Migration> migration_;  // made when handlers first have to run
};

}  // namespace mixcomm
