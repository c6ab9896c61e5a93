#include "control/waits.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "control/interrupts.h"

namespace mixcomm {

Waits::Watch::Watch(Waits& waits, StalledTransfer transfer, bool blocks) : waits_(waits) {
  std::lock_guard lock(waits.mutex_);
  id_ = waits.next_id_++;
  waits.watched_[id_] = {std::move(transfer), blocks ? pthread_self() : 0};
}

Waits::Watch::~Watch() {
  std::lock_guard lock(waits_.mutex_);
  waits_.watched_.erase(id_);
}

void Waits::set_uncancellable(bool uncancellable) {
  thread_local const bool is_main = syscall(SYS_gettid) == getpid();
  interrupts_before_.store(uncancellable && is_main ? int64_t{interrupts} : -1, kRelaxed);
  uncancellable_.store(uncancellable, kRelaxed);
}

bool Waits::missed_interrupt() const {
  const int64_t before = interrupts_before_;
  return before >= 0 && before != interrupts;
}

std::optional<Wait> Waits::collective() const {
  // Read in this order, `call` is the awaited one if the id has not changed meanwhile.
  const uint64_t id = collective_.load(std::memory_order_acquire);
  const Signature call = history_.last();
  if (id == 0 || id != collective_.load(std::memory_order_acquire)) return std::nullopt;
  return Wait{id, call, std::nullopt};
}

std::optional<Wait> Waits::oldest() const {
  if (auto wait = collective()) return wait;
  std::lock_guard lock(mutex_);
  if (watched_.empty()) return std::nullopt;
  return Wait{watched_.begin()->first, history_.last(), watched_.begin()->second.transfer};
}

std::optional<Wait> Waits::blocking(std::optional<pthread_t> thread) const {
  const auto matches = [&](pthread_t blocked) { return blocked && (!thread || thread == blocked); };
  std::lock_guard lock(mutex_);
  for (const auto& [id, watched] : watched_) {
    if (matches(watched.blocked)) return Wait{id, history_.last(), watched.transfer};
  }
  return matches(blocked_on_queue_) ? collective() : std::nullopt;
}

bool Waits::is_blocked_here() const {
  return blocked_on_queue_ == pthread_self() || blocking(pthread_self());
}

}  // namespace mixcomm
