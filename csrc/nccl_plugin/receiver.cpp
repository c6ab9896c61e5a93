#include "nccl_plugin/receiver.h"

#include <sys/epoll.h>

#include <cstring>

namespace mixcomm::nccl {
namespace {

constexpr const char* kClosedEarly = "it exited or closed the connection before a message had come";
constexpr const char* kBadChunk = "it sent a chunk that does not fit its message";

}  // namespace

Receiver::Receiver(Streams streams, Workers& workers, std::span<Traffic> traffic)
    : Connection(std::move(streams), workers, traffic), states_(streams_.sockets.size()) {
  // The first receive then starts them all.
  for (Stream& stream : states_) stream.awaited = 0;
}

void Receiver::on_post(Request&) {
  for (size_t index = 0; index < states_.size(); ++index) {
    std::unique_lock lock(mutex_);
    if (states_[index].awaited != posted_ - 1) continue;
    states_[index].awaited.reset();
    lock.unlock();
    // The rest of the chunk may be in the inbox, so this asks for an event that is always there.
    watch(index, EPOLLOUT);
  }
}

void Receiver::serve(size_t index) {
  Stream& stream = states_[index];
  do {
    if (!stream.chunk) {
      stream.chunk = stream.inbox.take_header(
          [&](std::byte* to, size_t bytes) { return read(index, to, bytes); });
      if (!stream.chunk) break;
    }
    if (!stream.request && !match(stream)) return;
    read_data(index);
  } while (!stream.chunk && stream.inbox.has_header());  // No event would announce that one.
  if (!stream.at_end) return watch(index, EPOLLIN);
  if (stream.chunk || stream.inbox.size() > 0) throw lost(kClosedEarly);
  std::lock_guard lock(mutex_);
  stream.finished = true;
}

// Checks the stream's chunk against its receive. Returns false if that has yet to be posted.
bool Receiver::match(Stream& stream) {
  const Chunk& chunk = *stream.chunk;
  std::lock_guard lock(mutex_);
  const uint32_t age = posted_ - chunk.message;
  if (static_cast<int32_t>(age) <= 0) {
    stream.awaited = chunk.message;
    return false;
  }
  Request& request = request_for(chunk.message);
  if (age > kMostRequests || request.state != Request::State::Posted) throw lost(kBadChunk);
  if (!request.begun) {
    if (chunk.total > request.bytes) {
      throw Error(Result::InvalidUsage,
                  "the peer at " + streams_.peer + " sent " + std::to_string(chunk.total) +
                      " bytes to a receive of " + std::to_string(request.bytes) +
                      ": the ranks disagree on a call's size, or on NCCL's settings");
    }
    request.bytes = chunk.total;
  }
  // Only an empty message has an empty chunk, and it has only one.
  const bool may_be_empty = !std::exchange(request.begun, true) && chunk.total == 0;
  if (chunk.total != request.bytes || (chunk.length == 0 && !may_be_empty) ||
      !chunk.fits(request.bytes, request.bytes - request.taken)) {
    throw lost(kBadChunk);
  }
  request.taken += chunk.length;
  stream.request = &request;
  stream.placed = 0;
  return true;
}

void Receiver::read_data(size_t index) {
  Stream& stream = states_[index];
  const size_t length = stream.chunk->length;
  std::byte* to = stream.request->data + stream.chunk->offset;
  const size_t buffered = std::min(stream.inbox.size(), length - stream.placed);
  std::copy_n(stream.inbox.data(), buffered, to + stream.placed);
  stream.inbox.drop(buffered);
  stream.placed += buffered;
  if (stream.placed < length) {
    stream.placed += read(index, to + stream.placed, length - stream.placed);
  }
  if (stream.placed < length) return;
  traffic_[index].received.fetch_add(length, std::memory_order_relaxed);
  stream.chunk.reset();
  std::lock_guard lock(mutex_);
  count_moved(*std::exchange(stream.request, nullptr), length);
}

size_t Receiver::read(size_t index, std::byte* to, size_t bytes) {
  const ssize_t got = recv(streams_.sockets[index].get(), to, bytes, 0);
  if (got < 0 && !would_block()) throw lost(std::strerror(errno));
  states_[index].at_end = got == 0;
  return std::max<ssize_t>(got, 0);
}

// A sender may close as soon as its kernel has the data, so the end of one stream is no error.
void Receiver::check(const Request& request) {
  std::lock_guard lock(mutex_);
  const auto has_stopped = [](const Stream& stream) { return stream.finished || stream.awaited; };
  if (std::ranges::all_of(states_, has_stopped) && request.state != Request::State::Done) {
    throw lost(kClosedEarly);
  }
}

}  // namespace mixcomm::nccl
