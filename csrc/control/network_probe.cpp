#include "control/network_probe.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <cerrno>

namespace mixcomm {
namespace {

int option(const Descriptor& socket, int level, int name) {
  int value = 0;
  socklen_t length = sizeof value;
  getsockopt(socket.get(), level, name, &value, &length);
  return value;
}

NetworkProbe::State state_after(int error) {
  return error == ECONNREFUSED ? NetworkProbe::State::Refused : NetworkProbe::State::Failed;
}

}  // namespace

bool is_retransmitting(const Descriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  // A packet that does not even leave this host is tried again as a window probe.
  return info.tcpi_retransmits > 0 || info.tcpi_probes > 0;
}

NetworkProbe::NetworkProbe(const ProbeRoute& route, Test test)
    : socket_(socket(route.source.ss_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)),
      test_(test) {
  const auto* source = reinterpret_cast<const sockaddr*>(&route.source);
  const auto* target = reinterpret_cast<const sockaddr*>(&route.target);
  if (bind(socket_.get(), source, sizeof route.source) != 0 ||
      (connect(socket_.get(), target, sizeof route.target) != 0 && errno != EINPROGRESS)) {
    state_ = state_after(errno);
  }
}

NetworkProbe::State NetworkProbe::advance() {
  pollfd ready = watched();
  if (state_ == State::Connecting && poll(&ready, 1, 0) > 0) state_ = begin_test();
  if (state_ == State::Waiting) state_ = look_for_answer();
  return state_;
}

pollfd NetworkProbe::watched() const {
  if (state_ == State::Connecting) return {socket_.get(), POLLOUT, 0};
  return {state_ == State::Waiting && test_ == Test::Process ? socket_.get() : -1, POLLIN, 0};
}

NetworkProbe::State NetworkProbe::begin_test() {
  if (const int error = option(socket_, SOL_SOCKET, SO_ERROR)) return state_after(error);
  if (test_ == Test::Process) {
    return shutdown(socket_.get(), SHUT_WR) == 0 ? State::Waiting : State::Failed;
  }
  const std::string packet(option(socket_, IPPROTO_TCP, TCP_MAXSEG), '\0');
  const ssize_t sent = send(socket_.get(), packet.data(), packet.size(), MSG_NOSIGNAL);
  return sent > 0 ? State::Waiting : State::Failed;
}

NetworkProbe::State NetworkProbe::look_for_answer() {
  if (test_ == Test::Process) {
    // A listener that closes resets the connections that it has not accepted.
    char byte;
    const ssize_t got = recv(socket_.get(), &byte, 1, 0);
    return got == 0 ? State::Passed : got < 0 && errno == EAGAIN ? State::Waiting : State::Failed;
  }
  // If the peer has closed the connection first, it answers the packet with a reset.
  int unacknowledged = 0;
  ioctl(socket_.get(), SIOCOUTQ, &unacknowledged);
  return !unacknowledged || option(socket_, SOL_SOCKET, SO_ERROR) ? State::Passed : State::Waiting;
}

}  // namespace mixcomm
