#include "runtime/queue.h"

#include <utility>

namespace mixcomm {

Sequencer::Turn::Turn(Sequencer& sequencer) {
  std::lock_guard lock(sequencer.mutex_);
  within_callback_ = sequencer.in_callback_here();
  if (!within_callback_ && (sequencer.is_running() || !sequencer.queue_.empty())) return;
  sequencer.runner_ = std::this_thread::get_id();
  sequencer.in_callback_ = false;
  sequencer_ = &sequencer;
}

Sequencer::Turn::~Turn() {
  if (!sequencer_) return;
  std::lock_guard lock(sequencer_->mutex_);
  sequencer_->in_callback_ = within_callback_;
  if (within_callback_) return;
  sequencer_->runner_ = {};
  if (!sequencer_->queue_.empty()) sequencer_->changed_.notify_one();
}

std::shared_ptr<Sequencer::Task> Sequencer::submit(std::function<void()> body, bool is_callback) {
  auto task = std::make_shared<Task>();
  task->body = std::move(body);
  task->is_callback = is_callback;
  std::unique_lock lock(mutex_);
  if (in_callback_here()) {
    run(*task, lock);
    return task;
  }
  if (!worker_.joinable() && !stopping_) {
    worker_ = start_background_thread("mixcomm-worker", [this] { serve(); });
  }
  const auto due = delay_.count() ? Clock::now() + delay_ : kAtOnce;
  const bool is_news = queue_.empty() || due < due_;
  if (is_news) due_ = due;
  queue_.push_back(task);
  lock.unlock();
  if (is_news) changed_.notify_one();
  return task;
}

void Sequencer::set_delay(Seconds delay) {
  std::lock_guard lock(mutex_);
  delay_ = std::chrono::duration_cast<Clock::duration>(delay);
}

void Sequencer::then(Task& task, std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!task.done) return task.callbacks.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void Sequencer::help(const Task& task) {
  std::unique_lock lock(mutex_);
  while (!task.done && !queue_.empty() && (!is_running() || in_callback_here())) run_next(lock);
}

bool Sequencer::is_running_here() const {
  std::lock_guard lock(mutex_);
  return runner_ == std::this_thread::get_id();
}

void Sequencer::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  std::thread worker = std::move(worker_);
  lock.unlock();
  changed_.notify_one();
  if (worker.joinable()) worker.join();
}

void Sequencer::run(Task& task, std::unique_lock<std::mutex>& lock) {
  const auto outer_runner = std::exchange(runner_, std::this_thread::get_id());
  const bool outer_callback = std::exchange(in_callback_, task.is_callback);
  lock.unlock();
  std::exception_ptr error;
  try {
    task.body();
  } catch (...) {
    error = std::current_exception();
  }
  task.body = nullptr;  // lets go of the tensors

  lock.lock();
  task.done = true;
  bell_.ring();
  if (!task.callbacks.empty()) {
    in_callback_ = true;
    lock.unlock();
    for (const auto& callback : std::exchange(task.callbacks, {})) callback();
    lock.lock();
  }
  runner_ = outer_runner;
  in_callback_ = outer_callback;
  if (queue_.empty() ? stopping_ : is_due()) changed_.notify_one();
  if (error) std::rethrow_exception(error);
}

void Sequencer::run_next(std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<Task> task = std::move(queue_.front());
  queue_.pop_front();
  run(*task, lock);
}

// False once there will be no more.
bool Sequencer::await_work(std::unique_lock<std::mutex>& lock) {
  while (!queue_.empty() || !stopping_) {
    if (!queue_.empty() && !is_due()) {
      changed_.wait_until(lock, Clock::time_point(due_));  // a copy, since `due_` may change
    } else if (queue_.empty() || is_running()) {
      changed_.wait(lock);
      // Waking may have taken the core of a caller that was about to wait, and so to help. The
      // callers have a core each, whereas the workers of two ranks often end up sharing one.
      lock.unlock();
      sched_yield();
      lock.lock();
    } else {
      return true;
    }
  }
  return false;
}

void Sequencer::serve() {
  for (;;) {
    try {
      std::unique_lock lock(mutex_);
      if (!await_work(lock)) return;
      run_next(lock);
    } catch (const std::exception&) {
      // The task has noted its failure for whoever waits for it.
    }
  }
}

}  // namespace mixcomm
