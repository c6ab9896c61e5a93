#pragma once

#include <pthread.h>

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "control/diagnosis.h"
#include "control/history.h"

namespace mixcomm {

// Something that this rank waits for.
struct Wait {
  uint64_t id;  // differs from one wait to the next
  Signature call;
  std::optional<StalledTransfer> transfer;  // if set, the wait is for this and not for `call`
};

// What one group's calls are waiting for, as they post it for the control thread to read.
class Waits {
 public:
  // Posts a wait that is not for the collective in progress, for as long as it lives.
  class Watch {
   public:
    // `blocks` says that the calling thread will do nothing else until the wait ends.
    Watch(Waits& waits, StalledTransfer transfer, bool blocks);
    Watch(const Watch&) = delete;
    ~Watch();

   private:
    Waits& waits_;
    uint64_t id_;
  };

  // Says that a thread of the program's is blocked until a queue of the group has got further.
  class OnQueue {
   public:
    explicit OnQueue(Waits& waits) {
      std::atomic<pthread_t>& slot = waits.blocked_on_queue_;
      const pthread_t self = pthread_self();
      if (!waits.note_caller(self) || slot.load(kRelaxed) != 0) return;
      slot.store(self, kRelaxed);
      slot_ = &slot;
    }
    OnQueue(const OnQueue&) = delete;
    ~OnQueue() {
      if (slot_) slot_->store(0, kRelaxed);
    }

   private:
    std::atomic<pthread_t>* slot_ = nullptr;
  };

  Waits(const CallHistory& history, pthread_t caller) : history_(history), caller_(caller) {}

  // The program's thread that last issued or awaited a call.
  pthread_t caller() const { return caller_.load(kRelaxed); }
  // Returns whether this thread is one of the program's.
  bool note_caller(pthread_t self = pthread_self()) {
    if (caller() != self && !in_background_thread()) caller_.store(self, kRelaxed);
    return caller() == self;
  }

  // For the last call in the history. One thread at a time.
  void begin_collective() { collective_.store(++collectives_, std::memory_order_release); }
  void end_collective() { collective_.store(0, std::memory_order_release); }

  // While this is set, a failure of the group cannot be raised, so it ends the process.
  void set_uncancellable(bool uncancellable);
  bool is_uncancellable() const { return uncancellable_; }
  // Whether Ctrl-C has come while the main thread is in such a call.
  bool missed_interrupt() const;

  std::optional<Wait> collective() const;
  // The collective if there is one.
  std::optional<Wait> oldest() const;
  // What `thread` is blocked on. Any thread will do if there is none.
  std::optional<Wait> blocking(std::optional<pthread_t> thread) const;
  // Whether the calling thread is already in a wait, as a signal handler's may be.
  bool is_blocked_here() const;

 private:
  static constexpr auto kRelaxed = std::memory_order_relaxed;

  struct Watched {
    StalledTransfer transfer;
    pthread_t blocked;  // or 0
  };

  const CallHistory& history_;
  std::atomic<pthread_t> caller_, blocked_on_queue_ = 0;
  uint64_t collectives_ = 0;
  std::atomic<uint64_t> collective_ = 0;  // the id of its wait, or 0 between calls
  std::atomic<bool> uncancellable_ = false;
  // While the main thread is in an uncancellable call: the count of Ctrl-Cs before it. Else -1.
  std::atomic<int64_t> interrupts_before_ = -1;

  mutable std::mutex mutex_;
  std::map<uint64_t, Watched> watched_;
  uint64_t next_id_ = uint64_t{1} << 63;  // apart from the collectives' ids
};

}  // namespace mixcomm
