// A stream is a thread that runs tasks in order, and sleeps while there are none.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "runtime.h"

namespace stand_in {

struct Capture;
class Stream;

// The point that a stream has reached once it has run `count` tasks.
struct Mark {
  Stream* stream = nullptr;
  uint64_t count = 0;

  bool is_reached() const;
  void wait() const;
};

// Never destroyed, since marks point to it.
class Stream {
 public:
  explicit Stream(int device, int priority = 0) : device(device), priority(priority) {}

  void put(Task task) {
    {
      const std::lock_guard lock(mutex_);
      tasks_.push_back(std::move(task));
      if (queued_++ == 0) std::thread(&Stream::serve, this).detach();
    }
    has_task_.notify_one();
  }

  Mark mark() { return {this, queued_}; }

  void wait_for(Mark mark) {
    if (mark.stream != this && !mark.is_reached()) put([mark] { mark.wait(); });
  }

  const int device, priority;
  std::atomic<Capture*> capture = nullptr;

 private:
  friend Mark;

  void serve() {
    pthread_setname_np(pthread_self(), "stand-in stream");
    for (std::unique_lock lock(mutex_);; ++done_, progressed_.notify_all()) {
      has_task_.wait(lock, [&] { return !tasks_.empty(); });
      Task task = std::move(tasks_.front());
      tasks_.pop_front();
      lock.unlock();
      task();
      task = nullptr;
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable has_task_, progressed_;
  std::deque<Task> tasks_;
  std::atomic<uint64_t> queued_ = 0, done_ = 0;
};

inline bool Mark::is_reached() const { return !stream || stream->done_ >= count; }

inline void Mark::wait() const {
  if (is_reached()) return;
  std::unique_lock lock(stream->mutex_);
  stream->progressed_.wait(lock, [&] { return is_reached(); });
}

// The stream behind a handle, where CUDA's special handles name the current device's default one.
Stream& stream_of(cudaStream_t handle);

}  // namespace stand_in
