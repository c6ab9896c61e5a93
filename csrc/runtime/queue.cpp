#include "runtime/queue.h"

#include <utility>

namespace mixcomm {

Queue::Turn::Turn(Queue& queue) {
  std::lock_guard lock(queue.mutex_);
  within_callback_ = queue.in_callback_here();
  if (!within_callback_ && (queue.is_running() || !queue.queue_.empty())) return;
  queue.runner_ = std::this_thread::get_id();
  queue.in_callback_ = false;
  owner_ = &queue;
}

Queue::Turn::~Turn() {
  if (!owner_) return;
  std::lock_guard lock(owner_->mutex_);
  owner_->in_callback_ = within_callback_;
  if (within_callback_) return;
  owner_->runner_ = {};
  if (!owner_->queue_.empty()) owner_->changed_.notify_one();
}

std::shared_ptr<Queue::Task> Queue::submit(std::function<void()> body, bool is_callback) {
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

void Queue::set_delay(Seconds delay) {
  std::lock_guard lock(mutex_);
  delay_ = std::chrono::duration_cast<Clock::duration>(delay);
}

void Queue::then(Task& task, std::function<void()> callback) {
  std::unique_lock lock(mutex_);
  if (!task.done) return task.callbacks.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void Queue::help(const Task& task) {
  std::unique_lock lock(mutex_);
  while (!task.done && !queue_.empty() && (!is_running() || in_callback_here())) run_next(lock);
}

bool Queue::is_running_here() const {
  std::lock_guard lock(mutex_);
  return runner_ == std::this_thread::get_id();
}

void Queue::stop() {
  std::unique_lock lock(mutex_);
  stopping_ = true;
  std::thread worker = std::move(worker_);
  lock.unlock();
  changed_.notify_one();
  if (worker.joinable()) worker.join();
}

void Queue::run(Task& task, std::unique_lock<std::mutex>& lock) {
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

void Queue::run_next(std::unique_lock<std::mutex>& lock) {
  const std::shared_ptr<Task> task = std::move(queue_.front());
  queue_.pop_front();
  run(*task, lock);
}

// False once there will be no more.
bool Queue::await_work(std::unique_lock<std::mutex>& lock) {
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

void Queue::serve() {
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
