#pragma once

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/wait.h"

namespace mixcomm {

// The loop that polls whatever cannot signal, for all communicators of the process.
class ProgressThread {
 public:
  // Returns the time until the next poll, or nothing to wait for a `wake`. It must not throw.
  using Poll = std::function<std::optional<Seconds>()>;

  class Source {
   public:
    explicit Source(Poll poll, bool on_any_thread = false)
        : poll_(std::move(poll)), on_any_thread_(on_any_thread) {}

   private:
    friend class ProgressThread;
    const Poll poll_;
    const bool on_any_thread_;
    Clock::time_point due_ = Clock::time_point::max();
    bool listed_ = false;
  };

  // Two threads run the loop, so that a wait for the GIL never holds up what does not need it.
  static ProgressThread& without_gil();
  static ProgressThread& with_gil();

  // Does nothing the second time.
  void start(const char* name);
  // Has `source` polled within `delay`.
  void wake(const std::shared_ptr<Source>& source, Seconds delay = {});
  void add(Poll poll) { wake(std::make_shared<Source>(std::move(poll))); }
  // Polls the sources that may run on any thread, here and now.
  void poll_here();

 private:
  [[noreturn]] void serve();

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::shared_ptr<Source>> sources_;
  bool started_ = false;
};

// Pauses between polls that add at most a tenth to the time since something last moved.
class Backoff {
 public:
  Backoff(Seconds shortest, Seconds longest) : shortest_(shortest), longest_(longest) {}

  void reset() { last_moved_ = Clock::now(); }
  Seconds pause() const {
    // A sleep oversleeps by about this much, so shorter pauses only yield.
    constexpr Seconds kShortestSleep{100e-6};
    const Seconds idle = Clock::now() - last_moved_;
    if (idle < kShortestSleep && (shortest_ > Seconds() || may_yield())) return shortest_;
    return std::clamp(idle / 10, shortest_, longest_);
  }

 private:
  const Seconds shortest_, longest_;
  Clock::time_point last_moved_ = Clock::now();
};

}  // namespace mixcomm
