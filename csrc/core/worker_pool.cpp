#include "core/worker_pool.h"

#include <system_error>
#include <utility>
#include <vector>

#include "core/fork.h"

namespace mixcomm {
namespace {

// The pool counts as blocked when no job has started for this long: two of Python's time slices.
constexpr Seconds kBlockedTime{0.01};
// A worker beyond the usual number ends when it has been idle for this long.
constexpr Seconds kIdleTime{5};

}  // namespace

WorkerPool& WorkerPool::instance() { return per_process<WorkerPool>(); }

void WorkerPool::start() {
  std::lock_guard lock(mutex_);
  while (workers_ < kWorkers) add_worker();
}

void WorkerPool::post(const std::shared_ptr<Job>& job, Clock::time_point due) {
  std::unique_lock lock(mutex_);
  if (job->listed_ && job->due_ <= due) return;
  if (!job->listed_) {
    waiting_.push_back(job);
    job->listed_ = true;
    job->may_defer_ = job->on_deferred_ != nullptr;
    job->told_ = false;
  }
  job->due_ = due;
  watch_if_short_of_workers();
  lock.unlock();
  changed_.notify_one();
}

void WorkerPool::post_essential(std::function<void()> body) {
  ++essential_jobs_;
  post([this, body = std::move(body)] {
    body();
    --essential_jobs_;
  });
}

void WorkerPool::expedite(const std::shared_ptr<Job>& job) {
  std::lock_guard lock(mutex_);
  if (!job->listed_ || may_start(*job)) return void(job->may_defer_ = false);
  job->may_defer_ = false;
  watch_if_short_of_workers();
  changed_.notify_one();
}

void WorkerPool::withdraw(const std::shared_ptr<Job>& job) {
  std::lock_guard lock(mutex_);
  if (std::exchange(job->listed_, false)) waiting_.remove(job);
}

bool WorkerPool::is_idle() {
  std::lock_guard lock(mutex_);
  return waiting_.empty() && running_ == 0;
}

void WorkerPool::prepare_workers(std::function<void()> set_up) {
  std::lock_guard lock(mutex_);
  set_ups_.push_back(std::move(set_up));
}

void WorkerPool::add_worker() {
  start_background_thread("mixcomm-worker", [this] { serve(); });
  ++workers_;
}

void WorkerPool::serve() {
  std::unique_lock lock(mutex_);
  size_t set_ups_done = 0;
  for (auto retire_at = from_now(kIdleTime);;) {
    const auto now = Clock::now();
    auto next = waiting_.end();
    for (auto job = waiting_.begin(); job != waiting_.end(); ++job) {
      if (may_start(**job) && (next == waiting_.end() || (*job)->due_ < (*next)->due_)) next = job;
    }
    if (next == waiting_.end() || (*next)->due_ > now) {
      const bool is_spare = workers_ > kWorkers;
      if (next != waiting_.end()) {
        changed_.wait_until(lock, Clock::time_point((*next)->due_));  // a copy, as it may change
      } else if (is_spare && now >= retire_at) {
        return void(--workers_);
      } else {
        is_spare ? void(changed_.wait_until(lock, retire_at)) : changed_.wait(lock);
      }
      // Waking may have taken the core of a caller that was about to wait, and so to run the call
      // itself. The callers have a core each, whereas the workers of two ranks often share one.
      lock.unlock();
      sched_yield();
      lock.lock();
      continue;
    }
    std::shared_ptr<Job> job = std::move(*next);
    waiting_.erase(next);
    job->listed_ = false;
    const bool deferrable = job->on_deferred_ != nullptr;
    ++running_;
    deferrable_running_ += deferrable;
    last_start_ = now;
    // This worker may have been the one that kept the time for the others.
    if (!waiting_.empty()) changed_.notify_one();
    watch_if_short_of_workers();
    const std::vector<std::function<void()>> set_ups(
        set_ups_.begin() + std::exchange(set_ups_done, set_ups_.size()), set_ups_.end());
    lock.unlock();
    for (const auto& set_up : set_ups) set_up();
    std::exchange(job, nullptr)->body_();
    lock.lock();
    --running_;
    deferrable_running_ -= deferrable;
    retire_at = from_now(kIdleTime);
  }
}

void WorkerPool::watch_if_short_of_workers() {
  if (!waiting_.empty() && (running_ == workers_ || deferrable_running_ >= kWorkers)) {
    ProgressThread::without_gil().wake(watcher_, kBlockedTime);
  }
}

std::optional<Seconds> WorkerPool::watch() {
  std::unique_lock lock(mutex_);
  const auto now = Clock::now();
  if (waiting_.empty()) return std::nullopt;
  if (now - last_start_ < kBlockedTime) return kBlockedTime;
  bool needs_worker = false, look_again = false;
  std::vector<std::shared_ptr<Job>> deferred;
  for (const auto& job : waiting_) {
    if (job->due_ > now) {
      look_again = true;
    } else if (may_start(*job)) {
      needs_worker = look_again = true;
    } else if (!std::exchange(job->told_, true)) {
      deferred.push_back(job);
    }
  }
  try {
    if (needs_worker && running_ == workers_) add_worker();
  } catch (const std::system_error&) {
    // The job keeps its place, for the next try or the next free worker.
  }
  lock.unlock();
  for (const auto& job : deferred) job->on_deferred_();
  return look_again ? std::optional(kBlockedTime) : std::nullopt;
}

}  // namespace mixcomm
