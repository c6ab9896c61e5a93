#include "core/wait.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <csignal>
#include <utility>

namespace mixcomm {
namespace {

// About 10 µs, which covers the skew between ranks that call in step.
constexpr int kSpins = 400;
// About 200 µs on a free core: several times what falling asleep and waking up costs.
constexpr int kYields = 500;
// A background thread shares its core with the program's own work.
constexpr int kBackgroundYields = 20;
// About as long as the spins.
constexpr int kBriefYields = 20;
// Under a quota a thread may still yield for 2% of its time. With none, ranks that call in step
// never recover from one sleep: each outlasts its spins while the other wakes up. With this much,
// `benchmarks/waiting.py quota` has calls back to back on `native` at 2 µs, and 5 on one core.
constexpr Seconds kRation{400e-6}, kRationPeriod{0.02};
// A yield and a look at the sockets take up to 3 µs. The rest of a longer gap went to other work.
constexpr Seconds kLongestYield{5e-6};
// Long beside the time slice that it costs to find the core still busy.
constexpr Seconds kTimeWithoutYields{0.05};

std::atomic<bool> sparing_cpu_quota = false;
thread_local bool in_background = false;
thread_local bool last_wait_slept = false;
thread_local Clock::time_point yields_again;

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
  const int yields = in_background ? kBackgroundYields : kYields;
  // Ranks that take turns would spin in vain at every turn.
  if (sparing_cpu_quota && last_wait_slept) return {0, yields, 0};
  if (!oversubscribed && yields_again != Clock::time_point()) {
    if (Clock::now() < yields_again) return {kSpins, 0, 0};
    yields_again = {};
  }
  return {oversubscribed ? 0 : kSpins, yields, oversubscribed ? kBriefYields : 0};
}

void SpinPolicy::note_sleep(bool slept) { last_wait_slept = slept; }

void SpinPolicy::note_lost_core() {
  if (!in_background) yields_again = from_now(kTimeWithoutYields);
}

void spare_cpu_quota() { sparing_cpu_quota = true; }

bool may_yield() {
  if (!sparing_cpu_quota) return true;
  thread_local Clock::time_point period_began, last_asked;
  thread_local Seconds spent;
  const auto now = Clock::now();
  spent += std::min<Seconds>(now - std::exchange(last_asked, now), kLongestYield);
  if (now - period_began >= kRationPeriod) {
    period_began = now;
    spent = {};
  }
  return spent < kRation;
}

bool in_background_thread() { return in_background; }

std::thread background_thread(const char* name, std::function<void()> body) {
  return std::thread([name, body = std::move(body)] {
    sigset_t asynchronous;
    sigfillset(&asynchronous);
    for (int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&asynchronous, fault);
    pthread_sigmask(SIG_BLOCK, &asynchronous, nullptr);
    pthread_setname_np(pthread_self(), name);
    in_background = true;
    body();
  });
}

}  // namespace mixcomm
