#pragma once

#include <optional>

#include "native/tcp/connection.h"
#include "native/tcp/endpoint.h"

namespace mixcomm {

// Carries one communicator's messages to and from a peer, in order and one at a time each way. It
// never blocks, except to find out why a stream has broken.
//
// A message's *head* takes the first stream, with all of a short message. The chunks of a long
// one go to whichever streams have room, and say where they belong.
class StripedChannel {
 public:
  // Without a `wakeup`, a waiter's sleeps must be short.
  StripedChannel(TcpEndpoint& endpoint, int peer, TcpConnection& connection,
                 Wakeup* wakeup = nullptr);
  StripedChannel(const StripedChannel&) = delete;
  ~StripedChannel();

  // Begins a message, on at most `width` streams.
  void send(const Chunk::Label& label, const std::byte* data, size_t bytes, int width);
  // Sends what it can. Returns whether all has been handed to the kernel.
  bool push();

  // The next message has probably come, so `peek` should read without waiting for a poll.
  void expect_message() { connection_.streams()[0].readable = true; }
  // The head of the next message, once it has come.
  std::optional<Chunk> peek();
  // Begins to take that message. With a `reducer`, `to` becomes the reduction of `mine` and it.
  void receive(const Chunk& head, std::byte* to, Reducer reducer = nullptr,
               const std::byte* mine = nullptr);
  // Receives what it can. Returns whether the message is complete.
  bool pull();
  bool is_receiving() const { return receiving_width_ > 0; }
  // Whether the last `peek` found that the peer has closed the connection.
  bool has_ended() const { return has_ended_; }
  // For good: no thread touches the memory of its messages again.
  void cancel();

  // Whether any communicator has made the connection.
  bool is_open() const { return connection_.is_open(); }
  // The same, after looking for the peer's first stream.
  bool was_accepted();
  [[noreturn]] void raise_disconnect(int error);

  // Adds what `push`, or what `peek` and `pull`, are waiting for.
  void watch_sending(Poller& poller);
  void watch_receiving(Poller& poller);
  // Grows whenever this channel's bytes move.
  uint64_t moved() const { return moved_; }
  uint32_t messages_sent() const { return messages_sent_; }
  uint32_t messages_received() const { return member_.incoming.messages(); }

 private:
  class Lock;
  struct Outgoing {
    Chunk head;
    const std::byte* data;
    bool announced = false;
    size_t dealt = 0;
    bool spares_first = false;  // leaves that stream to other channels' short messages

    bool has_more() const { return !announced || dealt < head.total; }
    bool may_use(const TcpStream& stream) const { return stream.index > 0 || !spares_first; }
  };

  bool announce(TcpStream& first);
  bool deal(TcpStream& stream);
  void count_sent(const TcpStream& stream, const Chunk& chunk);
  void check(const TcpStream& stream, bool is_needed);

  TcpEndpoint& endpoint_;
  const int peer_;
  TcpConnection& connection_;
  const uint64_t id_;

  // Other channels' threads use these too, under the connection's lock.
  TrafficMeter meter_;
  TcpConnection::Member member_;
  TcpStream::Backlog backlog_ = 0;

  std::optional<Outgoing> outgoing_;
  uint32_t messages_sent_ = 0, receiving_width_ = 0;
  uint64_t queued_bytes_ = 0, moved_ = 0;
  bool has_ended_ = false;
};

}  // namespace mixcomm
