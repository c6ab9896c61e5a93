#include "native/tcp/sockets.h"

#include <linux/tcp.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <stdexcept>

namespace mixcomm {
namespace {

// A stream is given more data only when less than this waits in it, so a slow one gets little.
constexpr int kUnsentBytes = 32 << 10;

// No path within a data centre is this long. With 0.1% loss, eight streams measured 1.4 times as
// fast on BBR as on CUBIC at a round trip of 5 ms, and 4 times at 20 ms.
constexpr uint32_t kFarMicroseconds = 2000;

std::string congestion_control(const Descriptor& socket) {
  char name[16] = {};
  socklen_t length = sizeof name - 1;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name, &length);
  return name;
}

bool set_congestion_control(const Descriptor& socket, std::string_view name) {
  return setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0;
}

// BBR paces each stream at the rate that it last had, however free the link has since become.
// With it, eight streams measured 6% slower than one on a full link, and up to twice as slow on a
// free one; with CUBIC they were level. Any other choice of the site's is kept.
void avoid_bbr(const Descriptor& socket) {
  if (!congestion_control(socket).starts_with("bbr")) return;
  // Any user may choose Reno.
  if (!set_congestion_control(socket, "cubic")) set_congestion_control(socket, "reno");
}

std::unique_ptr<addrinfo, void (*)(addrinfo*)> resolve(const std::string& ip, int port) {
  addrinfo hints{}, *found = nullptr;
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  if (getaddrinfo(ip.c_str(), std::to_string(port).c_str(), &hints, &found) != 0) {
    throw std::runtime_error("not an IP address: " + ip);
  }
  return {found, freeaddrinfo};
}

}  // namespace

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

void tune(const Descriptor& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kUnsentBytes);
  avoid_bbr(socket);
}

void restore_bbr_if_far(const Descriptor& socket, const Descriptor& oldest) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(oldest.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  // An accepted socket's first round trip includes the time that its caller took to speak.
  if (info.tcpi_bytes_acked == 0 || info.tcpi_min_rtt < kFarMicroseconds) return;
  static const std::string usual =
      congestion_control(Descriptor(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)));
  if (usual.starts_with("bbr")) set_congestion_control(socket, usual);
}

Descriptor bound_socket(const std::string& ip) {
  const auto source = resolve(ip, 0);
  Descriptor socket(::socket(source->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket) throw_socket_error();
  set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  if (bind(socket.get(), source->ai_addr, source->ai_addrlen) != 0) throw_socket_error();
  return socket;
}

int begin_connecting(const Descriptor& socket, const std::string& ip, int port) {
  const auto target = resolve(ip, port);
  tune(socket);
  const bool begun = connect(socket.get(), target->ai_addr, target->ai_addrlen) == 0;
  return begun || errno == EINPROGRESS ? 0 : errno;
}

void throw_socket_error() {
  throw_errno(errno == EMFILE ? "opening a TCP stream (raise ulimit -n, or lower tcp_streams)"
                              : "opening a TCP stream");
}

}  // namespace mixcomm
