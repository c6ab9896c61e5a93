#include "native/tcp/reassembly.h"

#include <cstring>

namespace mixcomm {
namespace {

// Data to be reduced passes through this much memory, which stays in the L2 cache.
constexpr size_t kStagingBytes = 256 << 10;

std::byte* staging() {
  thread_local const auto memory = std::make_unique<std::byte[]>(kStagingBytes);
  return memory.get();
}

}  // namespace

const Chunk* Reassembly::head(const TcpStream& first) const {
  for (auto [each, end] = unexpected_.equal_range(messages_); each != end; ++each) {
    if (each->second.stream == 0) return &each->second.header;
  }
  return first.chunk && owns(*first.chunk) && !first.unexpected ? &*first.chunk : nullptr;
}

void Reassembly::begin(uint64_t total, std::byte* to, Reducer reducer, const std::byte* mine) {
  message_ = {total, to, reducer, mine};
  while (auto early = unexpected_.extract(messages_)) take(std::move(early.mapped()));
}

bool Reassembly::finish() {
  if (message_->missing > 0 || !message_->has_head) return false;
  message_.reset();
  ++messages_;
  return true;
}

bool Reassembly::needs(const TcpStream& stream) const {
  // A stream that has reached this channel's next message must wait for it.
  if (stream.chunk && owns(*stream.chunk) && !stream.unexpected) return can_take(stream);
  if (!message_) return !head(stream);
  return message_->unannounced > 0 || (stream.index == 0 && !message_->has_head);
}

bool Reassembly::can_take(const TcpStream& stream) const {
  return !is_corrupt_ && !stream.unexpected && is_current(*stream.chunk);
}

void Reassembly::take(TcpStream& stream) {
  Chunk& chunk = *stream.chunk;
  if (!stream.is_admitted && !(stream.is_admitted = admit(stream.index, chunk))) return;
  Inbox& inbox = stream.inbox;
  inbox.drop(place(chunk, inbox.data(), inbox.size()));
  if (chunk.length > 0 && !message_->reducer) {
    std::byte* to = message_->to + chunk.offset;
    place(chunk, to, stream.read(to, chunk.length));
  } else if (chunk.length > 0) {
    // The inbox keeps the odd bytes from one read to the next.
    std::byte* staged = staging();
    size_t bytes = inbox.size();
    std::memcpy(staged, inbox.data(), bytes);
    bytes += stream.read(staged + bytes, std::min<size_t>(chunk.length, kStagingBytes) - bytes);
    const size_t placed = place(chunk, staged, bytes);
    inbox.assign(staged + placed, bytes - placed);
  }
  if (chunk.length == 0) stream.chunk.reset();
}

void Reassembly::take(TcpStream::Unexpected chunk) {
  if (!is_current(chunk.header)) {
    unexpected_.emplace(chunk.header.message, std::move(chunk));
  } else if (admit(chunk.stream, chunk.header)) {
    place(chunk.header, chunk.data.get(), chunk.header.length);
  }
}

bool Reassembly::admit(int stream, const Chunk& chunk) {
  is_corrupt_ |= !chunk.fits(message_->total, message_->unannounced);
  if (is_corrupt_) return false;
  message_->unannounced -= chunk.length;
  message_->has_head |= stream == 0;
  meter_.count(stream, &Traffic::received, chunk);
  ++moved_;
  return true;
}

// Puts the chunk's next bytes where they belong. Returns how many it has used.
size_t Reassembly::place(Chunk& chunk, const std::byte* from, size_t bytes) {
  Message& message = *message_;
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
  moved_ += bytes;
  return bytes;
}

}  // namespace mixcomm
