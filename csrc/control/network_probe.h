#pragma once

#include <poll.h>

#include <cstdint>

#include "control/locations.h"
#include "core/fork.h"

namespace mixcomm {

// Whether the kernel has had to send again what is still unacknowledged on a TCP socket.
bool is_retransmitting(const Descriptor& socket);

// A new connection to a peer's listener, which tests one thing. It never blocks.
class NetworkProbe {
 public:
  enum class Test : uint8_t {
    Process,     // passes when the peer's process accepts the connection and closes it
    FullPacket,  // passes when the peer's kernel has got a packet of the largest size
  };
  enum class State : uint8_t { Connecting, Waiting, Passed, Refused, Failed };

  NetworkProbe(const ProbeRoute& route, Test test);

  State advance();
  State state() const { return state_; }
  bool is_over() const { return state_ >= State::Passed; }
  bool has_lost_packet() const { return state_ == State::Waiting && is_retransmitting(socket_); }
  // Becomes ready when `advance` has work, except for the acknowledgement of a packet.
  pollfd watched() const;

 private:
  State begin_test();
  State look_for_answer();

  Descriptor socket_;
  Test test_;
  State state_ = State::Connecting;
};

}  // namespace mixcomm
