#include "runtime/sequencer.h"

#include <utility>

namespace mixcomm {

Sequencer::Turn::Turn(Sequencer& sequencer) {
  std::lock_guard lock(sequencer.mutex_);
  if (sequencer.is_running() || !sequencer.queue_.empty()) return;
  sequencer.runner_ = std::this_thread::get_id();
  sequencer_ = &sequencer;
}

Sequencer::Turn::~Turn() {
  if (!sequencer_) return;
  std::lock_guard lock(sequencer_->mutex_);
  sequencer_->runner_ = {};
  if (!sequencer_->queue_.empty()) sequencer_->changed_.notify_one();
}

std::shared_ptr<Sequencer::Task> Sequencer::submit(std::function<void()> body) {
  auto task = std::make_shared<Task>(std::move(body));
  {
    std::lock_guard lock(mutex_);
    if (!worker_.joinable() && !stopping_) {
      worker_ = start_background_thread("mixcomm-worker", [this] { serve(); });
    }
    queue_.push_back(task);
  }
  changed_.notify_one();
  return task;
}

void Sequencer::help(const Task& task) {
  std::unique_lock lock(mutex_);
  while (!task.done && !is_running() && !queue_.empty()) run_next(lock);
  if (!queue_.empty()) changed_.notify_one();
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

void Sequencer::run_next(std::unique_lock<std::mutex>& lock) {
  std::shared_ptr<Task> task = std::move(queue_.front());
  queue_.pop_front();
  runner_ = std::this_thread::get_id();
  lock.unlock();
  try {
    task->body();
  } catch (...) {
    task->error = std::current_exception();
  }
  task->body = nullptr;  // lets go of the tensors
  lock.lock();
  runner_ = {};
  task->done = true;
  bell_.ring();
}

void Sequencer::serve() {
  for (std::unique_lock lock(mutex_);;) {
    changed_.wait(lock, [&] { return queue_.empty() ? stopping_ : !is_running(); });
    if (queue_.empty()) return;
    run_next(lock);
  }
}

}  // namespace mixcomm
