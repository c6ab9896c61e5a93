#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "core/fork.h"

namespace mixcomm::nccl {

// A few threads that serve the streams of all connections. Sockets that are ready take turns,
// each on whichever thread is free. Thread-safe.
class Workers {
 public:
  explicit Workers(int threads);
  ~Workers() { join(); }

  // `serve` must not throw. It is called after a `watch`, never twice at a time, and seldom for
  // no reason.
  void add(const Descriptor& socket, std::function<void()> serve);
  // Has the socket served once, when it has one of epoll's `events`, or an error.
  void watch(const Descriptor& socket, uint32_t events);
  // Waits for a `serve` that is under way. None follows.
  void remove(const Descriptor& socket);

 private:
  struct Task {
    std::mutex running;
    std::function<void()> serve;
  };

  void work();
  void join();
  std::shared_ptr<Task> find(int socket);

  Descriptor epoll_, stop_;
  std::mutex mutex_;
  std::map<int, std::shared_ptr<Task>> tasks_;
  std::vector<std::thread> threads_;
};

}  // namespace mixcomm::nccl
