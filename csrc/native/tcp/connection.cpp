#include "native/tcp/connection.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <span>

namespace mixcomm {
namespace {

// A shorter message takes one stream.
constexpr size_t kStripedBytes = 256 << 10;
// Short chunks keep a slow stream from holding up the end of a message. Long ones cost fewer
// system calls and part-filled packets, so a stream that keeps up gets up to 8 MiB at a time. For
// 16 MiB there and back on a free link, that measured level with an uncut message, 2 MiB 6% slower,
// and 512 KiB 12% slower.
constexpr size_t kShortestChunk = 32 << 10;
constexpr int kMostDoublings = 8;
// A stream whose round trips take longer is not keeping up, even if it takes all that it is given:
// the queue of a shaped flow can swallow a whole message.
constexpr uint32_t kLaggingMicroseconds = 500;
// Data to be reduced passes through this much memory, which stays in the L2 cache.
constexpr size_t kStagingBytes = 256 << 10;

bool lags(const Descriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  return info.tcpi_rtt > kLaggingMicroseconds;
}

std::byte* staging() {
  thread_local const auto memory = std::make_unique<std::byte[]>(kStagingBytes);
  return memory.get();
}

}  // namespace

StripedConnection::StripedConnection(TcpConnector& connector, int peer,
                                     TcpConnector::Purpose purpose, bool connects)
    : connector_(connector),
      peer_(peer),
      purpose_(purpose),
      connects_(connects),
      streams_(connector.streams()) {}

bool StripedConnection::open(Stream& stream, bool urgent) {
  if (stream.open || stream.ended) return !stream.ended;
  if (!stream.socket) {
    stream.socket = connects_ ? connector_.connect_to(peer_)
                              : connector_.accept_from(peer_, purpose_, index(stream), urgent);
  }
  if (!stream.socket || !stream.writable) return false;
  if (connects_) {
    const TcpConnector::Hello hello = connector_.hello(peer_, purpose_, index(stream));
    if (::send(stream.socket.get(), &hello, sizeof hello, MSG_NOSIGNAL) < 0) {
      stream.writable = false;
      if (would_block()) return false;
      // The peer may have finished without this stream.
      connector_.diagnose_disconnect(peer_, errno);
      stream.ended = true;
      return false;
    }
  }
  ++connector_.traffic(index(stream)).sockets;
  ++moved_;
  return stream.open = true;
}

void StripedConnection::watch(Stream& stream, short events, Poller& poller) {
  if (stream.ended) return;
  if (!stream.socket) return poller.expect_more();
  const bool writes = events == POLLOUT || !stream.open;
  poller.add(stream.socket.get(), writes ? POLLOUT : POLLIN,
             writes ? stream.writable : stream.readable);
}

void StripedConnection::send(const Chunk::Label& label, const std::byte* data, size_t bytes,
                             int width) {
  if (bytes < kStripedBytes) width = 1;
  outgoing_ = {{label, bytes, 0, width == 1 ? bytes : 0, sent_++, static_cast<uint32_t>(width)},
               data};
  if (streams_[0].open) streams_[0].writable = true;
}

bool StripedConnection::push() {
  if (!outgoing_) return true;
  Outgoing& message = *outgoing_;
  Stream& first = streams_[0];
  if (!message.announced) {
    if (!open(first) && first.ended) connector_.raise_disconnect(peer_, 0);
    if (!first.open) return false;
    message.announced = true;
    message.dealt = message.head.length;
    first.outbox.put(message.head, message.data);
  }
  // A stream gets a chunk only while those before it lag: one stream is cheaper than several.
  bool written = true, dealing = message.dealt < message.head.total;
  for (Stream& stream : std::span(streams_).first(message.head.width)) {
    if (!stream.outbox.empty() && stream.writable) write(stream);
    if (dealing && stream.outbox.empty() && open(stream) && stream.writable)
      dealing = !deal(stream);
    written &= stream.outbox.empty();
  }
  if (written && message.dealt == message.head.total) outgoing_.reset();
  return !outgoing_;
}

// Returns whether the stream keeps up, or took the last chunk.
bool StripedConnection::deal(Stream& stream) {
  Outgoing& message = *outgoing_;
  Chunk chunk = message.head;
  chunk.offset = message.dealt;
  chunk.length = std::min(kShortestChunk << stream.doublings, chunk.total - chunk.offset);
  stream.outbox.put(chunk, message.data);
  if (!write(stream)) {
    stream.outbox.clear();
    return false;
  }
  message.dealt += chunk.length;
  const bool keeps_up = stream.outbox.empty() && !lags(stream.socket);
  stream.doublings = std::clamp(stream.doublings + (keeps_up ? 1 : -1), 0, kMostDoublings);
  return keeps_up || message.dealt == message.head.total;
}

// Returns whether the stream took any bytes.
bool StripedConnection::write(Stream& stream) {
  const Chunk& header = stream.outbox.header();
  // A long message's head shares a packet with the chunk that follows it at once.
  const int more = header.length == 0 && outgoing_->dealt < header.total ? MSG_MORE : 0;
  const ssize_t sent = stream.outbox.write(stream.socket, more);
  stream.writable = stream.outbox.empty();
  if (sent < 0 && would_block()) return false;
  if (sent < 0) connector_.raise_disconnect(peer_, errno);
  moved_ += sent;
  connector_.traffic(index(stream)).sent.fetch_add(sent, std::memory_order_relaxed);
  return true;
}

bool StripedConnection::is_delivered() const {
  return std::ranges::all_of(streams_, [](const Stream& stream) {
    int unacknowledged = 0;
    if (stream.open) ioctl(stream.socket.get(), SIOCOUTQ, &unacknowledged);
    return unacknowledged == 0;
  });
}

void StripedConnection::watch_sending(Poller& poller) {
  if (!outgoing_) return;
  const bool more = outgoing_->dealt < outgoing_->head.total || !outgoing_->announced;
  for (Stream& stream :
       std::span(streams_).first(outgoing_->announced ? outgoing_->head.width : 1)) {
    if (more || !stream.outbox.empty()) watch(stream, POLLOUT, poller);
  }
}

const Chunk* StripedConnection::peek() {
  Stream& first = streams_[0];
  if (!read_header(first)) return nullptr;
  if (!first.chunk->is_head(received_, streams_.size())) connector_.raise_disconnect(peer_, EPROTO);
  return &*first.chunk;
}

void StripedConnection::receive(std::byte* to, Reducer reducer, const std::byte* mine) {
  const Chunk& head = *streams_[0].chunk;
  incoming_ = {head, to, reducer, mine, head.total, head.total};
}

bool StripedConnection::pull() {
  if (!incoming_) return true;
  bool can_go_on = false;
  for (Stream& stream : std::span(streams_).first(incoming_->head.width)) {
    // No poll would announce a chunk that is already in the inbox.
    do {
      if (!read_header(stream) || !is_current(stream)) break;
      read_data(stream);
    } while (!stream.chunk && stream.inbox.has_header());
    if (stream.ended && stream.chunk && stream.counted) connector_.raise_disconnect(peer_, 0);
    can_go_on |= !stream.ended;
  }
  if (incoming_->missing > 0 && !can_go_on) connector_.raise_disconnect(peer_, 0);
  if (incoming_->missing > 0) return false;
  incoming_.reset();
  ++received_;
  return true;
}

void StripedConnection::watch_receiving(Poller& poller) {
  for (Stream& stream : std::span(streams_).first(incoming_ ? incoming_->head.width : 1)) {
    // A stream that has reached the next message must wait for it.
    if (!stream.chunk || stream.counted) watch(stream, POLLIN, poller);
  }
}

bool StripedConnection::read_header(Stream& stream) {
  if (stream.chunk) return true;
  if (!stream.inbox.has_header() && !open(stream)) return false;
  stream.chunk = stream.inbox.take_header(
      [&](std::byte* to, size_t bytes) { return read(stream, to, bytes); });
  stream.counted = false;
  return stream.chunk.has_value();
}

bool StripedConnection::is_current(Stream& stream) {
  if (stream.counted) return true;
  if (stream.chunk->message != received_) return false;
  if (!stream.chunk->fits(incoming_->head.total, incoming_->unannounced)) {
    connector_.raise_disconnect(peer_, EPROTO);
  }
  incoming_->unannounced -= stream.chunk->length;
  return stream.counted = true;
}

void StripedConnection::read_data(Stream& stream) {
  Chunk& chunk = *stream.chunk;
  Inbox& inbox = stream.inbox;
  inbox.drop(place(stream, inbox.data(), inbox.size()));
  if (chunk.length > 0 && !incoming_->reducer) {
    std::byte* to = incoming_->to + chunk.offset;
    place(stream, to, read(stream, to, chunk.length));
  } else if (chunk.length > 0) {
    // The inbox keeps the odd bytes from one read to the next.
    std::byte* staged = staging();
    size_t bytes = inbox.size();
    std::memcpy(staged, inbox.data(), bytes);
    bytes += read(stream, staged + bytes, std::min<size_t>(chunk.length, kStagingBytes) - bytes);
    const size_t placed = place(stream, staged, bytes);
    inbox.assign(staged + placed, bytes - placed);
  }
  if (chunk.length == 0) stream.chunk.reset();
}

// Puts the chunk's next bytes where they belong. Returns how many it has used.
size_t StripedConnection::place(Stream& stream, const std::byte* from, size_t bytes) {
  Chunk& chunk = *stream.chunk;
  Incoming& message = *incoming_;
  if (bytes >= chunk.length) {
    bytes = chunk.length;
  } else if (message.reducer) {
    bytes -= bytes % Chunk::kAlignment;
  }
  if (bytes == 0) return 0;
  if (message.reducer) {
    const std::byte* sources[] = {from, message.mine + chunk.offset};
    message.reducer({sources, 2, bytes, message.to + chunk.offset});
  } else {
    copy_bytes(message.to + chunk.offset, from, bytes);
  }
  chunk.offset += bytes;
  chunk.length -= bytes;
  message.missing -= bytes;
  return bytes;
}

size_t StripedConnection::read(Stream& stream, std::byte* to, size_t bytes) {
  if (!stream.readable || stream.ended) return 0;
  const ssize_t got = recv(stream.socket.get(), to, bytes, 0);
  stream.readable = got == static_cast<ssize_t>(bytes);
  if (got > 0) {
    moved_ += got;
    connector_.traffic(index(stream)).received.fetch_add(got, std::memory_order_relaxed);
    return got;
  }
  if (got < 0 && would_block()) return 0;
  if (got < 0) connector_.diagnose_disconnect(peer_, errno);
  stream.ended = true;
  return 0;
}

}  // namespace mixcomm
