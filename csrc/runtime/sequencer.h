#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "core/wait.h"

namespace mixcomm {

// Runs tasks one at a time, first in, first out: on a caller's thread when it would otherwise
// wait, which saves two hand-offs, and else on a worker.
class Sequencer {
 public:
  struct Task {
    std::function<void()> body;
    std::atomic<bool> done = false;
    std::exception_ptr error;
  };

  // The right to run on the calling thread. False if a task is running or queued.
  class Turn {
   public:
    explicit Turn(Sequencer& sequencer);
    Turn(const Turn&) = delete;
    ~Turn();
    explicit operator bool() const { return sequencer_ != nullptr; }

   private:
    Sequencer* sequencer_ = nullptr;
  };

  ~Sequencer() { stop(); }

  std::shared_ptr<Task> submit(std::function<void()> body);
  // Runs queued tasks here until `task` is done, or another thread has the turn.
  void help(const Task& task);
  // Rung after each task.
  Doorbell& bell() { return bell_; }
  // True in a signal handler that interrupted a task, which must not wait for another.
  bool is_running_here() const;
  // Finishes the queue. Later tasks run only if somebody helps.
  void stop();

 private:
  void run_next(std::unique_lock<std::mutex>& lock);
  void serve();
  bool is_running() const { return runner_ != std::thread::id(); }

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::shared_ptr<Task>> queue_;
  std::thread::id runner_;
  bool stopping_ = false;
  Doorbell bell_;
  std::thread worker_;
};

}  // namespace mixcomm
