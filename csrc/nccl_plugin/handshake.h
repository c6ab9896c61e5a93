// Makes the streams of one connection. NCCL carries a Handle from the Listener to the Connector,
// and then polls both. Neither blocks, and the Connector does not wait for the Listener's polls.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/wait.h"
#include "native/tcp/acceptor.h"
#include "nccl_plugin/abi.h"
#include "nccl_plugin/interfaces.h"

namespace mixcomm::nccl {

struct Handle {
  // Change it with any change to what the ends of a connection send each other.
  static constexpr std::array<char, 4> kMagic = {'m', 'x', 'n', '2'};
  struct Endpoint {
    Ip ip;  // of version 0 where there is none
    uint16_t port;
  };

  // Throws if NCCL's bytes are not a handle of ours.
  static Handle read(const void* bytes);

  std::array<char, 4> magic;
  Token token;
  uint16_t streams;  // the most that the listener takes
  uint16_t silence_seconds;
  std::array<Endpoint, 5> endpoints;
};
static_assert(sizeof(Handle) <= kHandleBytes);

// The first bytes on a stream.
struct Hello {
  Token token;
  uint16_t stream, streams;
};

// What a handshake yields.
struct Streams {
  std::vector<Descriptor> sockets;
  std::string peer;  // its address, for messages
  int silence_seconds;
};

class Listener {
 public:
  Listener(const Interfaces& interfaces, int streams, int silence_seconds);

  const Handle& handle() const { return handle_; }
  std::optional<Streams> poll();

 private:
  Handle handle_;
  Acceptor<Hello> acceptor_;
  std::vector<Descriptor> sockets_;
  std::string peer_;
  Deadline deadline_{std::nullopt};  // set by the first stream
};

class Connector {
 public:
  Connector(const Interfaces& interfaces, int streams, const Handle& handle);

  std::optional<Streams> poll();

 private:
  struct Route {
    Ip source;
    Handle::Endpoint target;
  };
  struct Attempt {
    Route route;
    Descriptor socket;
    int error = 0;

    bool has_connected();
  };

  Attempt attempt(const Route& route) const;
  bool find_route();
  [[noreturn]] void give_up() const;

  const Handle handle_;
  const size_t streams_;
  Deadline deadline_;           // for a route, and then for the other streams
  std::vector<Route> untried_;  // the best first
  Clock::time_point next_try_;
  // One for each route until a route is found, and then one for each stream.
  std::vector<Attempt> attempts_;
  bool has_route_ = false;
};

}  // namespace mixcomm::nccl
