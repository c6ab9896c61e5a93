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
  // A socket's descriptor, and a serial number, since an event may outlast the socket that it is
  // for.
  struct Key {
    int socket;
    uint32_t serial;

    auto operator<=>(const Key&) const = default;
  };

  explicit Workers(int threads);
  ~Workers() { join(); }

  // `serve` must not throw. It is called only after a `watch`, and never twice at a time.
  Key add(const Descriptor& socket, std::function<void()> serve);
  // Has the socket served once, when it has one of epoll's `events`, or an error.
  void watch(Key key, uint32_t events);
  // Waits for a `serve` that is under way. None follows.
  void remove(Key key);

 private:
  struct Task {
    std::mutex running;
    std::function<void()> serve;
  };

  void work();
  void join();
  std::shared_ptr<Task> find(Key key);

  Descriptor epoll_, stop_;
  std::mutex mutex_;
  std::map<Key, std::shared_ptr<Task>> tasks_;
  uint32_t added_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace mixcomm::nccl
