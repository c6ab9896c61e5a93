#include "nccl_plugin/connection.h"

#include <algorithm>

namespace mixcomm::nccl {

using State = Connection::Request::State;

Connection::Connection(Streams streams, Workers& workers, std::span<Traffic> traffic)
    : streams_(std::move(streams)), traffic_(traffic), workers_(workers) {
  for (Request& request : requests_) request.connection = this;
  for (size_t stream = 1; stream < streams_.sockets.size(); ++stream) {
    keys_.push_back(workers_.add(streams_.sockets[stream], [this, stream] {
      try {
        if (!failed_) serve(stream);
      } catch (...) {
        fail(std::current_exception());
      }
    }));
  }
}

// Runs a part of one of NCCL's calls. After a failure, here or on a worker, the streams are closed
// before NCCL hears of it, so that its memory is left alone and the peer fails too.
template <class Body>
void Connection::unless_failed(const Body& body) {
  std::lock_guard calling(calling_);
  try {
    if (!failed_) return body();
  } catch (...) {
    fail(std::current_exception());
  }
  close();
  std::rethrow_exception(failure_);
}

Connection::Request* Connection::post(void* data, size_t bytes, const void* region) {
  Request* posted = nullptr;
  unless_failed([&] {
    Request& request = request_for(posted_);
    if (request.state != State::Free) return;
    {
      std::lock_guard lock(mutex_);
      request.data = static_cast<std::byte*>(data);
      request.region = region;
      request.bytes = bytes;
      request.begun = false;
      request.taken = request.moved = 0;
      request.state = State::Posted;
      ++posted_;
    }
    on_post(request);
    posted = &request;
  });
  return posted;
}

std::optional<size_t> Connection::test(Request& request) {
  if (request.state != State::Done) {
    unless_failed([&] {
      serve(0);
      if (request.state != State::Done) check(request);
    });
  }
  if (request.state != State::Done) return std::nullopt;
  const size_t bytes = request.bytes;
  request.state = State::Free;
  return bytes;
}

void Connection::deregister(const void* region) {
  std::lock_guard calling(calling_);
  if (std::ranges::any_of(requests_, [&](const Request& request) {
        return request.state == State::Posted && request.region == region;
      })) {
    fail(std::make_exception_ptr(
        Error(Result::InvalidUsage, "memory was deregistered while a request used it")));
    close();
  }
}

void Connection::close() {
  for (const Workers::Key key : keys_) workers_.remove(key);
  keys_.clear();
  streams_.sockets.clear();
}

void Connection::watch(size_t stream, uint32_t events) {
  if (stream > 0) workers_.watch(keys_[stream - 1], events);
}

void Connection::count_moved(Request& request, size_t bytes) {
  request.moved += bytes;
  if (request.moved == request.bytes) request.state = State::Done;
}

Error Connection::lost(const std::string& cause) const {
  return {Result::RemoteError, "lost the peer at " + streams_.peer + ": " + cause};
}

void Connection::fail(std::exception_ptr cause) {
  std::lock_guard lock(mutex_);
  if (!failure_) failure_ = cause;
  failed_ = true;
}

}  // namespace mixcomm::nccl
