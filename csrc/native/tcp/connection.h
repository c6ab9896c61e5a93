#pragma once

#include <optional>
#include <vector>

#include "kernels/kernels.h"
#include "native/tcp/connector.h"
#include "native/tcp/framing.h"
#include "native/tcp/poller.h"

namespace mixcomm {

// Carries messages to and from one peer, in order and one at a time each way. It never blocks.
//
// A message's *head* takes the first stream, with all of a short message. The chunks of a long
// one go to whichever streams have room, and say where they belong.
class StripedConnection {
 public:
  // One end `connects` the streams, and the other answers.
  StripedConnection(TcpConnector& connector, int peer, TcpConnector::Purpose purpose,
                    bool connects);

  // Begins a message, on at most `width` streams.
  void send(const Chunk::Label& label, const std::byte* data, size_t bytes, int width);
  // Sends what it can. Returns whether all has been handed to the kernel.
  bool push();
  // Whether the peer's host has acknowledged all that was sent.
  bool is_delivered() const;

  // The next message has probably come, so `peek` should read without waiting for a poll.
  void expect_message() { streams_[0].readable = true; }
  // The head of the next message, once it has come.
  const Chunk* peek();
  // Begins to take that message. With a `reducer`, `to` becomes the reduction of `mine` and it.
  void receive(std::byte* to, Reducer reducer = nullptr, const std::byte* mine = nullptr);
  // Receives what it can. Returns whether the message is complete.
  bool pull();
  bool is_receiving() const { return incoming_.has_value(); }
  // Whether the peer has closed the link after its last message.
  bool has_ended() const { return streams_[0].ended && !streams_[0].chunk; }
  bool was_connected() { return open(streams_[0], true) || streams_[0].ended; }

  // Adds what `push`, or what `peek` and `pull`, are waiting for.
  void watch_sending(Poller& poller);
  void watch_receiving(Poller& poller);
  // Grows whenever bytes move.
  uint64_t moved() const { return moved_; }

 private:
  struct Stream {
    Descriptor socket;
    bool open = false, ended = false;
    bool writable = true, readable = true;  // false until a poll says otherwise

    Outbox outbox;
    int doublings = 0;  // of the shortest chunk: a stream that keeps up gets longer ones

    std::optional<Chunk> chunk;  // what is left of the one being read
    bool counted = false;        // whether it has been checked against its message
    Inbox inbox;
  };
  struct Outgoing {
    Chunk head;
    const std::byte* data;
    bool announced = false;
    size_t dealt = 0;
  };
  struct Incoming {
    Chunk head;
    std::byte* to;
    Reducer reducer;
    const std::byte* mine;
    size_t unannounced, missing;
  };

  bool open(Stream& stream, bool urgent = false);
  void watch(Stream& stream, short events, Poller& poller);
  int index(const Stream& stream) const { return &stream - streams_.data(); }
  bool deal(Stream& stream);
  bool write(Stream& stream);
  bool read_header(Stream& stream);
  bool is_current(Stream& stream);
  void read_data(Stream& stream);
  size_t place(Stream& stream, const std::byte* from, size_t bytes);
  size_t read(Stream& stream, std::byte* to, size_t bytes);

  TcpConnector& connector_;
  const int peer_;
  const TcpConnector::Purpose purpose_;
  const bool connects_;
  std::vector<Stream> streams_;
  std::optional<Outgoing> outgoing_;
  std::optional<Incoming> incoming_;
  uint32_t sent_ = 0, received_ = 0;
  uint64_t moved_ = 0;
};

}  // namespace mixcomm
