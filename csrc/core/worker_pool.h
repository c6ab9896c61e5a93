#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "core/progress.h"

namespace mixcomm {

// Something for a worker to do. It may block, and must not throw.
class Job {
 public:
  // A job with `on_deferred` may be left waiting while the pool is full, and is told so once.
  explicit Job(std::function<void()> body, std::function<void()> on_deferred = nullptr)
      : body_(std::move(body)), on_deferred_(std::move(on_deferred)) {}

 private:
  friend class WorkerPool;
  const std::function<void()> body_, on_deferred_;
  Clock::time_point due_;
  bool listed_ = false, may_defer_ = false, told_ = false;
};

// The threads that run asynchronous calls, callbacks and blocking waits for all communicators.
//
// Their number is fixed, as long as that makes progress. A job that must not be deferred and finds
// all of them blocked gets one more from the progress thread, so no caller ever starts a thread.
class WorkerPool {
 public:
  // Enough for the groups that one training step keeps busy at a time.
  static constexpr int kWorkers = 4;

  static WorkerPool& instance();

  // Does nothing the second time.
  void start();
  // Has `job` run once, when it is `due` or at an earlier time that it has been posted for.
  void post(const std::shared_ptr<Job>& job, Clock::time_point due = {});
  void post(std::function<void()> body) { post(std::make_shared<Job>(std::move(body))); }
  // The same for a job that the process must not exit without.
  void post_essential(std::function<void()> body);
  bool has_essential_jobs() const { return essential_jobs_ > 0; }
  // If `job` is waiting, it is deferred no longer.
  void expedite(const std::shared_ptr<Job>& job);
  void withdraw(const std::shared_ptr<Job>& job);
  bool is_idle();
  // Every worker, new ones too, runs `set_up` once, before its next job.
  void prepare_workers(std::function<void()> set_up);

 private:
  using Jobs = std::list<std::shared_ptr<Job>>;

  void add_worker();
  void serve();
  bool may_start(const Job& job) const { return !job.may_defer_ || deferrable_running_ < kWorkers; }
  void watch_if_short_of_workers();
  std::optional<Seconds> watch();

  std::mutex mutex_;
  std::condition_variable changed_;
  Jobs waiting_;
  std::vector<std::function<void()>> set_ups_;
  int workers_ = 0, running_ = 0, deferrable_running_ = 0;
  std::atomic<int> essential_jobs_ = 0;
  Clock::time_point last_start_;
  const std::shared_ptr<ProgressThread::Source> watcher_ =
      std::make_shared<ProgressThread::Source>([this] { return watch(); });
};

}  // namespace mixcomm
