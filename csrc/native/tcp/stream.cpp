#include "native/tcp/stream.h"

#include <linux/sockios.h>
#include <sys/ioctl.h>

#include "native/tcp/sockets.h"

namespace mixcomm {

void TcpStream::fail(int cause) {
  error = cause;
  has_ended = true;
}

void TcpStream::watch(short events, Poller& poller) {
  if (has_ended) return;
  if (!socket) return poller.expect_more();
  const bool writes = events == POLLOUT || !is_open;
  poller.add(socket.get(), writes ? POLLOUT : POLLIN, writes ? writable : readable);
}

void TcpStream::queue(const Chunk& header, const std::byte* message, Backlog& sender) {
  queued.push_back({{}, &sender});
  queued.back().outbox.put(header, message);
  sender += queued.back().outbox.unsent();
}

void TcpStream::write(int flags) {
  while (!queued.empty() && writable && !error) {
    auto& [outbox, sender] = queued.front();
    const ssize_t sent = outbox.write(socket, flags);
    if (!outbox.empty()) writable = false;
    if (sent < 0) {
      if (!would_block()) error = errno;
      return;
    }
    bytes_written += sent;
    if (sender) *sender -= sent;
    if (outbox.empty()) queued.erase(queued.begin());
  }
}

bool TcpStream::holds(const Backlog& sender) const {
  return std::ranges::find(queued, &sender, &Queued::sender) != queued.end();
}

void TcpStream::withdraw(Backlog& sender) {
  for (auto each = queued.begin(); each != queued.end();) {
    if (each->sender != &sender) {
      ++each;
      continue;
    }
    sender -= each->outbox.unsent();
    if (each->outbox.unsent() == sizeof(Chunk) + each->outbox.header().length) {
      each = queued.erase(each);
    } else {
      each->sender = nullptr;
      each->outbox.keep_copy();
    }
  }
}

uint64_t TcpStream::acknowledged() const {
  int unacknowledged = 0;
  ioctl(socket.get(), SIOCOUTQ, &unacknowledged);
  return bytes_written - std::min<uint64_t>(unacknowledged, bytes_written);
}

bool TcpStream::read_header() {
  if (!chunk && error != EPROTO) {
    chunk = inbox.take_header([&](std::byte* to, size_t bytes) { return read(to, bytes); });
    is_admitted = false;
    if (chunk && chunk->length > Chunk::kLongest) {
      chunk.reset();
      fail(EPROTO);
    }
  }
  return chunk.has_value();
}

size_t TcpStream::read(std::byte* to, size_t bytes) {
  if (!is_open || !readable || has_ended) return 0;
  const ssize_t got = recv(socket.get(), to, bytes, 0);
  if (got != static_cast<ssize_t>(bytes)) readable = false;
  if (got > 0) return bytes_read += got, got;
  if (got == 0 || !would_block()) fail(got == 0 ? error : errno);
  return 0;
}

std::optional<TcpStream::Unexpected> TcpStream::set_aside() {
  if (!unexpected) {
    unexpected = {index, *chunk, std::unique_ptr<std::byte[]>(new std::byte[chunk->length])};
  }
  std::byte* const end = unexpected->data.get() + unexpected->header.length;
  const size_t at_hand = std::min<size_t>(inbox.size(), chunk->length);
  std::copy_n(inbox.data(), at_hand, end - chunk->length);
  inbox.drop(at_hand);
  chunk->length -= at_hand;
  if (chunk->length > 0) chunk->length -= read(end - chunk->length, chunk->length);
  if (chunk->length > 0) return std::nullopt;
  chunk.reset();
  return std::exchange(unexpected, std::nullopt);
}

}  // namespace mixcomm
