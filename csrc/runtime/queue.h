#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/wait.h"

namespace mixcomm {

// Runs tasks one at a time, first in, first out: on a caller's thread when it would otherwise
// wait, which saves two hand-offs, and else on a worker.
//
// A task's callbacks run before the next task, and what they start runs at once, ahead of the
// queue. So its place in the order does not depend on how full the queue was on this rank.
class Queue {
 public:
  struct Task {
    std::function<void()> body;
    bool is_callback = false;  // whether what `body` starts runs at once
    std::atomic<bool> done = false;
    std::vector<std::function<void()>> callbacks;
  };

  // The right to run on the calling thread. False if another task comes first.
  class Turn {
   public:
    explicit Turn(Queue& queue);
    Turn(const Turn&) = delete;
    ~Turn();
    explicit operator bool() const { return owner_ != nullptr; }

   private:
    Queue* owner_ = nullptr;
    bool within_callback_ = false;
  };

  ~Queue() { stop(); }

  // What `body` throws goes to the thread that runs it; the worker drops it.
  std::shared_ptr<Task> submit(std::function<void()> body, bool is_callback);
  // The worker leaves tasks that are submitted from now on to `help` for this long, unless one
  // behind them is due sooner.
  void set_delay(Seconds delay);
  // Runs `callback`, which must not throw, once `task` is done: here and now if it already is.
  void then(Task& task, std::function<void()> callback);
  // Runs queued tasks here until `task` is done, or another thread has the turn.
  void help(const Task& task);
  // Rung after each task.
  Doorbell& bell() { return bell_; }
  // Whether this thread has the turn: it is in a callback, or in a signal handler within a task.
  bool is_running_here() const;
  // Finishes the queue. Later tasks run only if somebody helps.
  void stop();

 private:
  void run(Task& task, std::unique_lock<std::mutex>& lock);
  void run_next(std::unique_lock<std::mutex>& lock);
  void serve();
  bool await_work(std::unique_lock<std::mutex>& lock);
  bool is_due() const { return stopping_ || due_ == kAtOnce || Clock::now() >= due_; }
  bool is_running() const { return runner_ != std::thread::id(); }
  bool in_callback_here() const { return in_callback_ && runner_ == std::this_thread::get_id(); }

  static constexpr Clock::time_point kAtOnce{};

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Task>> queue_;
  Clock::duration delay_{};
  Clock::time_point due_ = kAtOnce;  // when the worker takes up the queue
  std::thread::id runner_;
  bool in_callback_ = false;
  bool stopping_ = false;
  Doorbell bell_;
  std::thread worker_;
};

}  // namespace mixcomm
