#pragma once

#include <array>
#include <atomic>
#include <exception>
#include <mutex>
#include <span>

#include "nccl_plugin/error.h"
#include "nccl_plugin/handshake.h"
#include "nccl_plugin/workers.h"

namespace mixcomm::nccl {

// NCCL gives a finished request's size as an int.
inline constexpr size_t kMostBytes = 1 << 30;

// One end of NCCL's one-way connection: its requests, and the streams that carry them.
//
// Messages are cut into chunks, which say where they belong, so any stream may carry any chunk and
// several messages move at once. The first stream is served within NCCL's own calls, which spares
// a short message any hand-over between threads. The workers serve the others.
class Connection {
 public:
  struct Request {
    enum class State { Free, Posted, Done };

    Connection* connection;
    std::atomic<State> state = State::Free;
    std::byte* data;
    const void* region;  // NCCL's registration of that memory
    size_t bytes;        // for a receive, its room until the first chunk comes
    bool begun;          // whether a stream has taken a chunk of it
    size_t taken;        // bytes in the chunks that streams have taken
    size_t moved;        // bytes in those that they have finished
  };

  virtual ~Connection() = default;

  // Returns null while too many are in flight.
  Request* post(void* data, size_t bytes, const void* region);
  // Returns the message's size once it has moved, and then the request is gone.
  std::optional<size_t> test(Request& request);
  // After this nothing touches the region's memory. If a request still uses it, that ends the
  // connection: when NCCL aborts, it frees its buffers before it closes their connections.
  void deregister(const void* region);

 protected:
  Connection(Streams streams, Workers& workers, std::span<Traffic> traffic);

  // Moves what it can on the stream without blocking. One thread at a time serves a stream.
  virtual void serve(size_t stream) = 0;
  // These two run in NCCL's thread. `check` throws if a request that is not done never will be.
  virtual void on_post(Request& request) = 0;
  virtual void check(const Request& request) = 0;

  // Ends all work and closes the streams. A subclass's destructor must call it.
  void close();
  // Has a worker serve the stream once it has one of epoll's `events`, unless it is the first.
  void watch(size_t stream, uint32_t events);
  // Call with `mutex_` held, for a chunk that a stream has finished.
  void count_moved(Request& request, size_t bytes);
  Request& request_for(uint32_t message) { return requests_[message % kMostRequests]; }
  Error lost(const std::string& cause) const;

  Streams streams_;
  const std::span<Traffic> traffic_;
  // Guards the requests, and what the streams share. No system call runs under it.
  std::mutex mutex_;
  uint32_t posted_ = 0;  // how many messages, modulo 2^32

 private:
  template <class Body>
  void unless_failed(const Body& body);
  void fail(std::exception_ptr cause);

  Workers& workers_;
  std::vector<Workers::Key> keys_;  // of all streams but the first
  std::array<Request, kMostRequests> requests_;
  std::mutex calling_;  // NCCL may deregister memory from a second thread.
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
};

}  // namespace mixcomm::nccl
