// A library that blocks the main thread keeps Python from handling Ctrl-C. The control thread
// learns of it from here.
#pragma once

#include <atomic>
#include <csignal>

namespace mixcomm {

inline std::atomic<unsigned> interrupts = 0;

// Counts SIGINT, and passes it on to the present handler. Whoever sets another handler ends this.
inline void count_interrupts() {
  static void (*next)(int);
  constexpr void (*counting)(int) = [](int signal) {
    ++interrupts;
    next(signal);
  };
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  const auto present = action.sa_handler;
  if ((action.sa_flags & SA_SIGINFO) || present == counting) return;
  if (present == SIG_DFL || present == SIG_IGN) return;
  next = present;
  action.sa_handler = counting;
  sigaction(SIGINT, &action, nullptr);
}

}  // namespace mixcomm
