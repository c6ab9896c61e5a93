// The sockets of TCP streams, for the native backend and the NCCL plugin. None of them blocks.
#pragma once

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <string>

#include "core/fork.h"

namespace mixcomm {

inline constexpr int kMostStreams = 64;

// Of one stream, summed over the peers.
struct Traffic {
  std::atomic<uint64_t> sockets = 0, sent = 0, received = 0;
};

inline bool would_block() { return errno == EAGAIN || errno == EINTR; }
void set_option(const Descriptor& socket, int level, int name, int value);
// Sets the options of a stream. The sockets that a listener accepts inherit them.
void tune(const Descriptor& socket);
// `tune` replaces BBR, but on a long path only BBR keeps its rate through random losses. The
// `oldest` stream to the peer tells the length, since the others open when the queues are full.
void restore_bbr_if_far(const Descriptor& socket, const Descriptor& oldest);

// A socket at `ip`, which has no port until it connects or listens.
Descriptor bound_socket(const std::string& ip);
// Returns 0 if the connection is under way, and else why not, as an errno.
int begin_connecting(const Descriptor& socket, const std::string& ip, int port);
[[noreturn]] void throw_socket_error();

}  // namespace mixcomm
