#include "tracing/mapped_write.h"

#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <utility>

#include "core/fork.h"

namespace mixcomm {
namespace {

// MPI and Python's faulthandler may replace the handler at any time. Looking takes a system call,
// so writes within this many nanoseconds of a look do without.
constexpr int64_t kLookEvery = 100'000;

struct Guard {
  SpinLock mutex;
  int64_t looked_at = 0;
};

const uintptr_t page_size = sysconf(_SC_PAGESIZE);
std::atomic<void*> page_in_use = nullptr;
std::atomic<bool> is_lost = false;
struct sigaction displaced;

void* page_of(void* address) {
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(address) & -page_size);
}

void on_bus_error(int, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  if (void* page = page_in_use; is_fault && page && page == page_of(info->si_addr)) {
    const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    is_lost = mmap(page, page_size, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED;
    if (is_lost) return;
  }
  // It is the displaced handler's, but only once, since that may pass it back to this one.
  const struct sigaction next = std::exchange(displaced, {});
  sigaction(SIGBUS, &next, nullptr);
  if (!is_fault) raise(SIGBUS);  // A fault repeats itself.
}

void install_handler() {
  struct sigaction ours{}, before;
  ours.sa_sigaction = on_bus_error;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGBUS, &ours, &before);
  if (before.sa_sigaction != on_bus_error) displaced = before;
}

}  // namespace

MappedWrite::MappedWrite(void* place, int64_t now) : lock_(per_process<Guard>().mutex) {
  if (int64_t& looked_at = per_process<Guard>().looked_at; now - looked_at > kLookEvery) {
    looked_at = now;
    install_handler();
  }
  is_lost.store(false, std::memory_order_relaxed);
  page_in_use.store(page_of(place), std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

MappedWrite::~MappedWrite() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  page_in_use.store(nullptr, std::memory_order_relaxed);
}

bool MappedWrite::was_lost() const {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return is_lost.load(std::memory_order_relaxed);
}

}  // namespace mixcomm
