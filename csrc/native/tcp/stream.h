#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "native/tcp/framing.h"
#include "native/tcp/poller.h"

namespace mixcomm {

// One socket of a TcpConnection, with the chunks that are on their way in and out. It never blocks.
struct TcpStream {
  // Counts a sender's bytes that are still queued, and so also says whose a chunk is.
  using Backlog = size_t;
  struct Queued {
    Outbox outbox;
    Backlog* sender;
  };
  // A chunk that was read before its receiver could take it.
  struct Unexpected {
    int stream;
    Chunk header;
    std::unique_ptr<std::byte[]> data;
  };

  bool is_usable() const { return is_open && !has_ended && !error; }
  void fail(int cause);
  void watch(short events, Poller& poller);

  // `message` is where the whole message lies.
  void queue(const Chunk& header, const std::byte* message, Backlog& sender);
  // Writes what the socket has room for, whoever has queued it.
  void write(int flags = 0);
  bool holds(const Backlog& sender) const;
  // Gives a sender its memory back. A chunk that has been begun must still be written whole.
  void withdraw(Backlog& sender);
  uint64_t acknowledged() const;

  // Returns whether there is a `chunk`.
  bool read_header();
  size_t read(std::byte* to, size_t bytes);
  // Reads the rest of `chunk` into memory of its own, and returns that once it is whole.
  std::optional<Unexpected> set_aside();

  int index = 0;
  Descriptor socket;
  bool is_open = false, has_ended = false;
  int error = 0;
  std::atomic<bool> writable = true, readable = true;  // false until a poll says otherwise

  std::vector<Queued> queued;
  uint64_t bytes_written = 0, bytes_read = 0;
  int doublings = 0;  // of the shortest chunk: a stream that keeps up gets longer ones

  Inbox inbox;
  std::optional<Chunk> chunk;            // what is left of the one being read
  bool is_admitted = false;              // whether that has been checked against its message
  std::optional<Unexpected> unexpected;  // while it is being set aside
};

}  // namespace mixcomm
