#include "nccl_plugin/workers.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <bit>

#include "core/wait.h"

namespace mixcomm::nccl {

Workers::Workers(int threads)
    : epoll_(epoll_create1(EPOLL_CLOEXEC)), stop_(eventfd(0, EFD_CLOEXEC)) {
  epoll_event stop{EPOLLIN, std::bit_cast<epoll_data_t>(Key{stop_.get(), 0})};
  if (!epoll_ || !stop_ || epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_.get(), &stop) != 0) {
    throw_errno("starting the worker threads");
  }
  threads_.reserve(threads);
  try {
    while (threads--) threads_.push_back(background_thread("mixcomm-nccl", [this] { work(); }));
  } catch (...) {
    join();
    throw;
  }
}

Workers::Key Workers::add(const Descriptor& socket, std::function<void()> serve) {
  const auto task = std::make_shared<Task>();
  task->serve = std::move(serve);
  std::lock_guard lock(mutex_);
  const Key key{socket.get(), ++added_};
  tasks_[key] = task;
  return key;
}

void Workers::watch(Key key, uint32_t events) {
  epoll_event event{events | EPOLLONESHOT, std::bit_cast<epoll_data_t>(key)};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, key.socket, &event) != 0 &&
      epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, key.socket, &event) != 0) {
    throw_errno("watching a TCP stream");
  }
}

void Workers::remove(Key key) {
  if (const auto task = find(key)) {
    std::lock_guard idle(task->running);
    task->serve = nullptr;
  }
  epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, key.socket, nullptr);
  std::lock_guard lock(mutex_);
  tasks_.erase(key);
}

void Workers::join() {
  eventfd_write(stop_.get(), 1);  // Nobody reads it, so it wakes them all.
  for (std::thread& thread : threads_) thread.join();
}

void Workers::work() {
  for (epoll_event event;;) {
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    const auto key = std::bit_cast<Key>(uint64_t{event.data.u64});
    if (key.socket == stop_.get()) return;
    if (const auto task = find(key)) {
      std::lock_guard running(task->running);
      if (task->serve) task->serve();
    }
  }
}

std::shared_ptr<Workers::Task> Workers::find(Key key) {
  std::lock_guard lock(mutex_);
  const auto found = tasks_.find(key);
  return found == tasks_.end() ? nullptr : found->second;
}

}  // namespace mixcomm::nccl
