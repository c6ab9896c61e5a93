#pragma once

#include <map>
#include <optional>

#include "kernels/kernels.h"
#include "native/tcp/sockets.h"
#include "native/tcp/stream.h"

namespace mixcomm {

// Adds one channel's use of the streams to its communicator's totals.
class TrafficMeter {
 public:
  explicit TrafficMeter(Traffic* totals) : totals_(totals) {}
  void count(int stream, std::atomic<uint64_t> Traffic::* way, const Chunk& chunk) {
    const uint64_t bit = uint64_t{1} << stream;
    if (!(std::exchange(used_, used_ | bit) & bit)) ++totals_[stream].sockets;
    (totals_[stream].*way).fetch_add(sizeof chunk + chunk.length, std::memory_order_relaxed);
  }

 private:
  Traffic* const totals_;
  uint64_t used_ = 0;
};

// Puts together the messages that come to one channel, in order and one at a time.
class Reassembly {
 public:
  Reassembly(uint64_t channel, TrafficMeter& meter) : channel_(channel), meter_(meter) {}

  // What claims to be the head of the next message, once it has come on the `first` stream.
  const Chunk* head(const TcpStream& first) const;
  // Begins to take that message. With a `reducer`, `to` becomes the reduction of `mine` and it.
  void begin(uint64_t total, std::byte* to, Reducer reducer, const std::byte* mine);
  // Ends the message if it is complete, and returns whether it was.
  bool finish();

  bool owns(const Chunk& chunk) const { return chunk.channel == channel_; }
  // Whether the stream is at a chunk that `take` can put where it belongs.
  bool can_take(const TcpStream& stream) const;
  void take(TcpStream& stream);
  void take(TcpStream::Unexpected chunk);
  // Whether reading on in `stream` may bring this channel's next head or a piece of its message.
  bool needs(const TcpStream& stream) const;

  uint32_t messages() const { return messages_; }
  uint64_t moved() const { return moved_; }
  bool is_corrupt() const { return is_corrupt_; }

 private:
  struct Message {
    uint64_t total;
    std::byte* to;
    Reducer reducer;
    const std::byte* mine;
    size_t unannounced = total, missing = total;
    bool has_head = false;
  };

  bool is_current(const Chunk& chunk) const { return message_ && chunk.message == messages_; }
  bool admit(int stream, const Chunk& chunk);
  size_t place(Chunk& chunk, const std::byte* from, size_t bytes);

  const uint64_t channel_;
  TrafficMeter& meter_;
  std::optional<Message> message_;
  std::multimap<uint32_t, TcpStream::Unexpected> unexpected_;  // by message
  uint32_t messages_ = 0;
  uint64_t moved_ = 0;
  bool is_corrupt_ = false;
};

}  // namespace mixcomm
