#include "core/progress.h"

#include <utility>

#include "core/fork.h"

namespace mixcomm {
namespace {

constexpr Clock::time_point kNever = Clock::time_point::max();

struct Threads {
  ProgressThread without_gil, with_gil;
};

}  // namespace

ProgressThread& ProgressThread::without_gil() { return per_process<Threads>().without_gil; }
ProgressThread& ProgressThread::with_gil() { return per_process<Threads>().with_gil; }

void ProgressThread::start(const char* name) {
  std::lock_guard lock(mutex_);
  if (!started_) start_background_thread(name, [this] { serve(); });
  started_ = true;
}

void ProgressThread::wake(const std::shared_ptr<Source>& source, Seconds delay) {
  const auto due = from_now(delay);
  std::unique_lock lock(mutex_);
  if (source->due_ <= due) return;
  if (!source->listed_) sources_.push_back(source);
  source->listed_ = true;
  source->due_ = due;
  lock.unlock();
  changed_.notify_one();
}

void ProgressThread::poll_here() {
  std::unique_lock lock(mutex_);
  const auto sources = sources_;
  lock.unlock();
  for (const auto& source : sources) {
    if (source->on_any_thread_) source->poll_();
  }
}

void ProgressThread::serve() {
  std::vector<std::shared_ptr<Source>> due;
  for (std::unique_lock lock(mutex_);;) {
    const auto now = Clock::now();
    auto next = kNever;
    for (const auto& source : sources_) {
      if (source->due_ <= now) due.push_back(source);
      next = std::min(next, source->due_);
    }
    if (due.empty()) {
      next == kNever ? changed_.wait(lock) : void(changed_.wait_until(lock, next));
      continue;
    }
    for (const auto& source : due) {
      source->due_ = kNever;  // A `wake` during the poll brings it forward again.
      lock.unlock();
      const std::optional<Seconds> pause = source->poll_();
      lock.lock();
      if (pause) source->due_ = std::min(source->due_, from_now(*pause));
    }
    std::erase_if(sources_,
                  [](auto& source) { return !(source->listed_ = source->due_ != kNever); });
    lock.unlock();
    due.clear();
    sched_yield();
    lock.lock();
  }
}

}  // namespace mixcomm
