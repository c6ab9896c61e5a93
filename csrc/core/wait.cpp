#include "core/wait.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <thread>

namespace mixcomm {
namespace {

// About 10 µs, which covers the skew between ranks that call in step.
constexpr int kSpins = 400;
// About 200 µs on a free core: several times what falling asleep and waking up costs.
constexpr int kYields = 500;
// A background thread shares its core with the program's own work.
constexpr int kBackgroundYields = 20;

thread_local bool in_background = false;

}  // namespace

void Doorbell::wake(uint32_t word) {
  // Whoever loses this race leaves the waking to the winner.
  if (word_.compare_exchange_strong(word, word + 1)) {
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
  }
}

void Doorbell::sleep(uint32_t word, Seconds limit) {
  const auto nanoseconds = std::chrono::duration_cast<std::chrono::nanoseconds>(limit).count();
  const timespec timeout{nanoseconds / 1'000'000'000, nanoseconds % 1'000'000'000};
  syscall(SYS_futex, &word_, FUTEX_WAIT, word, &timeout, nullptr, 0);
}

SpinPolicy SpinPolicy::of_this_thread(bool oversubscribed) {
  return {oversubscribed ? 0 : kSpins, in_background ? kBackgroundYields : kYields};
}

bool in_background_thread() { return in_background; }

void start_background_thread(const char* name, std::function<void()> body) {
  std::thread([name, body = std::move(body)] {
    sigset_t asynchronous;
    sigfillset(&asynchronous);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&asynchronous, fault);
    pthread_sigmask(SIG_BLOCK, &asynchronous, nullptr);
    pthread_setname_np(pthread_self(), name);
    in_background = true;
    body();
  }).detach();
}

}  // namespace mixcomm
