#pragma once

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <thread>
#include <utility>

#include "core/signals.h"

namespace mixcomm {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

// As `poll` takes them.
inline int milliseconds(Seconds seconds) { return static_cast<int>(seconds.count() * 1000); }

// A time limit that begins now. Without a limit it reads no clock.
class Deadline {
 public:
  explicit Deadline(std::optional<Seconds> limit)
      : is_set_(limit.has_value()),
        limit_(limit.value_or(Seconds())),
        start_(limit ? Clock::now() : Clock::time_point{}) {}

  bool is_set() const { return is_set_; }
  bool passed() const { return is_set_ && Clock::now() - start_ >= limit_; }
  Seconds left(Seconds at_most) const {
    return is_set_ ? std::clamp<Seconds>(limit_ - (Clock::now() - start_), {}, at_most) : at_most;
  }

 private:
  bool is_set_;
  Seconds limit_;
  Clock::time_point start_;
};

inline Clock::time_point from_now(Seconds delay) {
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(delay);
}

// Lets a thread sleep until another, in any process that maps the bell, has news for it.
// All zero bytes is a valid bell.
class Doorbell {
 public:
  // Call after the news is stored. It costs one fence while nobody sleeps.
  void ring() {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    const uint32_t word = word_.load(std::memory_order_relaxed);
    if (word & kArmed) wake(word);
  }

  // Returns true without sleeping if `ready()`; else false, after a ring or `limit`.
  template <class Ready>
  bool sleep_unless(Ready&& ready, Seconds limit) {
    const uint32_t word = word_.fetch_or(kArmed) | kArmed;
    std::atomic_thread_fence(std::memory_order_seq_cst);
    if (ready()) return true;
    sleep(word, limit);
    return false;
  }

 private:
  static constexpr uint32_t kArmed = 1;  // the bits above it count the rings

  void wake(uint32_t word);
  void sleep(uint32_t word, Seconds limit);

  std::atomic<uint32_t> word_ = 0;
};

// How long a waiter keeps its core before it sleeps.
struct SpinPolicy {
  int spins;
  int yields;
  int brief_yields;  // those of them that stand in for the spins

  // `oversubscribed` says that ranks outnumber cores, so that spinning would hold up the rank
  // awaited.
  static SpinPolicy of_this_thread(bool oversubscribed);
  // Under a CPU quota, the wait after one that slept skips its spins.
  static void note_sleep(bool slept);
  // This thread then sleeps instead of yielding for a while. Beside a busy process each yield costs
  // a time slice, whereas a sleeper that is woken gets its core back at once.
  static void note_lost_core();
};

// For a process that shares a CPU quota with more ranks than it covers. A waiter that keeps an idle
// core then spends time that the rank awaited needs. This holds until the process ends.
void spare_cpu_quota();
// Whether a waiter that has outlasted a brief spin may yield once more, or else should sleep.
bool may_yield();

// A yield that takes this long has given the core to something else.
inline constexpr Seconds kLostCoreTime{0.001};
// A sleeper looks up this often, for failures and signals.
inline constexpr Seconds kCheckInterval{0.02};

// A thread that gets no signals and that waits without holding on to a core.
std::thread background_thread(const char* name, std::function<void()> body);
inline void start_background_thread(const char* name, std::function<void()> body) {
  background_thread(name, std::move(body)).detach();
}
bool in_background_thread();

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// For the short sections that every call passes through: it takes one atomic operation where a
// mutex takes two and a library call, which was a tenth of a small all-reduce.
class SpinLock {
 public:
  void lock() {
    for (int tries = 0; locked_.exchange(true, std::memory_order_acquire); ++tries) {
      // The holder may need this core, and may have a lower priority.
      tries < 50 ? relax_cpu() : tries < 100 ? void(sched_yield()) : void(usleep(50));
    }
  }
  void unlock() { locked_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> locked_ = false;
};

// Spins, yields, then sleeps on `bell` until `ready()`. `before_sleep()` throws to give up.
template <class Ready, class Bell, class BeforeSleep>
void wait_until(Ready&& ready, Bell& bell, bool oversubscribed, BeforeSleep&& before_sleep) {
  if (ready()) return;
  const SpinPolicy policy = SpinPolicy::of_this_thread(oversubscribed);
  if (policy.spins == 0) SpinPolicy::note_sleep(false);
  for (int i = 0; i < policy.spins; ++i) {
    relax_cpu();
    if (ready()) return;
  }
  // On a busy core each yield lasts a time slice, and failures and signals would go unseen.
  const auto start = Clock::now();
  auto before = start;
  for (int i = 0; i < policy.yields && (i < policy.brief_yields || may_yield()); ++i) {
    sched_yield();
    if (oversubscribed && ready()) return;  // Then each call yields, and the clock would show.
    const auto now = Clock::now();
    if (!oversubscribed && now - std::exchange(before, now) > kLostCoreTime)
      SpinPolicy::note_lost_core();
    if (ready()) return;
    if (now - start > kCheckInterval) break;
  }
  SpinPolicy::note_sleep(true);
  do {
    before_sleep();
    if (bell.sleep_unless(ready, kCheckInterval)) return;
    if (ready()) return;
    check_signals();
  } while (!ready());
}

}  // namespace mixcomm
