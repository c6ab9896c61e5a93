// Python's signal handlers, as the core's waits need them.
#include <sys/syscall.h>

#include <csignal>

#include "control/interrupts.h"
#include "python/python.h"

namespace mixcomm {
namespace {

// Those with which schedulers announce a preemption, and people end or time a job.
constexpr int kUsualSignals[] = {SIGTERM, SIGINT,  SIGUSR1, SIGUSR2,
                                 SIGHUP,  SIGQUIT, SIGALRM, SIGXCPU};

PyObject *getsignal, *default_int_handler;

bool is_main_thread() {
  // A fork makes the thread that called it the main one.
  thread_local unsigned generation = fork_generation();
  thread_local bool is_main = syscall(SYS_gettid) == getpid();
  if (std::exchange(generation, fork_generation()) != fork_generation()) {
    is_main = syscall(SYS_gettid) == getpid();
  }
  return is_main && PyGILState_GetThisThreadState();
}

void run_handlers() {
  if (!is_main_thread()) return;
  const HoldingGil gil;
  const InternalCode program(false);
  if (PyErr_CheckSignals() == 0) return;
  nb::python_error error;
  rethrow_as_interrupt(error);
}

bool has_handler(int signal) {
  const nb::object handler = nb::handle(getsignal)(signal);
  return handler.ptr() != default_int_handler && PyCallable_Check(handler.ptr());
}

bool has_handlers(SignalHooks::Among among) {
  if (!is_main_thread()) return false;
  const HoldingGil gil;
  if (among == SignalHooks::Among::Usual) return std::ranges::any_of(kUsualSignals, has_handler);
  for (int signal = 1; signal <= SIGRTMAX; ++signal) {
    if (has_handler(signal)) return true;
  }
  return false;
}

}  // namespace

void bind_signals(nb::module_& module) {
  // `signal.getsignal` wraps this one in Python code, which would itself run the handlers.
  const nb::object signals = nb::module_::import_("_signal");
  getsignal = nb::object(signals.attr("getsignal")).release().ptr();
  default_int_handler = nb::object(signals.attr("default_int_handler")).release().ptr();
  signal_hooks = {run_handlers, has_handlers};
  module.def("count_interrupts", count_interrupts);
}

}  // namespace mixcomm
