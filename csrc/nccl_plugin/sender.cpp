#include "nccl_plugin/sender.h"

#include <sys/epoll.h>

#include <cstring>

namespace mixcomm::nccl {
namespace {

// Chunks are multiples of the shortest. Where the cores were the limit, messages of 512 KiB moved
// 1.6 times as fast whole as in the shortest chunks.
constexpr size_t kShortestChunk = 64 << 10, kLongestChunk = 1 << 20;
constexpr Seconds kSilenceCheckInterval{0.25};

size_t divide_up(size_t a, size_t b) { return (a + b - 1) / b; }

// How many TCP segments have come, or 0 where the kernel does not say, as under gVisor.
uint32_t segments_received(const Descriptor& socket) {
  // Linux's tcp_info has grown beyond that of <netinet/tcp.h>.
  struct {
    std::byte earlier_fields[140];
    uint32_t segs_in;
  } info{};
  socklen_t length = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  return info.segs_in;
}

}  // namespace

Sender::Sender(Streams streams, Workers& workers, std::span<Traffic> traffic)
    : Connection(std::move(streams), workers, traffic), states_(streams_.sockets.size()) {}

// An even share of all that waits to be sent, so a lone message is spread over the streams, and
// many messages go whole. Call with `mutex_` held.
size_t Sender::chunk_bytes() const {
  if (states_.size() == 1) return kMostBytes;
  const size_t shortest_chunks = divide_up(backlog_, states_.size() * kShortestChunk);
  return std::clamp(shortest_chunks * kShortestChunk, kShortestChunk, kLongestChunk);
}

// Wakes a stream for each chunk that the first stream cannot take at once.
void Sender::on_post(Request& request) {
  std::unique_lock lock(mutex_);
  backlog_ += request.bytes;
  ++queued_;
  size_t chunks = std::max<size_t>(1, divide_up(request.bytes, chunk_bytes()));
  chunks -= states_[0].outbox.empty();
  for (size_t tries = 1; tries < states_.size() && chunks > 0; ++tries) {
    last_woken_ = last_woken_ % (states_.size() - 1) + 1;
    if (!std::exchange(states_[last_woken_].idle, false)) continue;
    --chunks;
    lock.unlock();
    watch(last_woken_, EPOLLOUT);
    lock.lock();
  }
  lock.unlock();
  serve(0);
}

void Sender::serve(size_t index) {
  Stream& stream = states_[index];
  if (stream.outbox.empty() && !take_chunk(stream)) return;
  if (stream.outbox.write(streams_.sockets[index]) < 0 && !would_block()) {
    throw lost(std::strerror(errno));
  }
  if (stream.outbox.empty()) {
    const Chunk& chunk = stream.outbox.header();
    traffic_[index].sent.fetch_add(chunk.length, std::memory_order_relaxed);
    std::lock_guard lock(mutex_);
    backlog_ -= chunk.length;
    count_moved(request_for(chunk.message), chunk.length);
    if ((stream.idle = dealing_ == queued_)) return;
  }
  watch(index, EPOLLOUT);
}

bool Sender::take_chunk(Stream& stream) {
  std::lock_guard lock(mutex_);
  if ((stream.idle = dealing_ == queued_)) return false;
  Request& request = request_for(dealing_);
  const size_t length = std::min(chunk_bytes(), request.bytes - request.taken);
  const auto width = static_cast<uint32_t>(states_.size());
  stream.outbox.put({{}, request.bytes, request.taken, length, dealing_, width}, request.data);
  request.taken += length;
  if (request.taken == request.bytes) ++dealing_;
  return true;
}

// A receiver that is late in posting stalls its streams just as a dead link does, and
// TCP_USER_TIMEOUT would fail both. But a living host goes on sending keep-alive probes.
void Sender::check(const Request&) {
  const auto now = Clock::now();
  if (now < next_check_) return;
  next_check_ = from_now(kSilenceCheckInterval);
  for (size_t index = 0; Stream& stream : states_) {
    const uint32_t segments = segments_received(streams_.sockets[index++]);
    if (segments == 0 || segments != std::exchange(stream.segments, segments)) {
      stream.heard = now;
    } else if (now - stream.heard > Seconds(streams_.silence_seconds)) {
      throw lost("its host has been silent for " + std::to_string(streams_.silence_seconds) + " s");
    }
  }
}

}  // namespace mixcomm::nccl
