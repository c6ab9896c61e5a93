#include "native/tcp/connector.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cstring>
#include <thread>

namespace mixcomm {
namespace {

// Callers that have proved nothing yet. Beyond this many, the oldest is dropped.
constexpr size_t kMostPending = 64;
constexpr Seconds kLookEvery{50e-6};
// How long the control mesh gets to say that a peer has died or is closing.
constexpr Seconds kExplanationTime{0.5};
// A stream is given more data only when less than this waits in it, so a slow one gets little.
constexpr int kUnsentBytes = 32 << 10;

void set_option(const Descriptor& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof value);
}

// BBR paces each stream at the rate that it last had, however free the link has since become.
// With it, eight streams measured 6% slower than one on a full link, and up to twice as slow on a
// free one; with CUBIC they were level. Any other choice of the site's is kept.
void avoid_bbr(const Descriptor& socket) {
  char current[16] = {};
  socklen_t length = sizeof current - 1;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, current, &length);
  if (!std::string_view(current).starts_with("bbr")) return;
  // Any user may choose Reno.
  for (const std::string_view name : {"cubic", "reno"}) {
    if (setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0)
      return;
  }
}

void tune(const Descriptor& socket) {
  set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set_option(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, kUnsentBytes);
  avoid_bbr(socket);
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

[[noreturn]] void throw_socket_error() {
  throw_errno(errno == EMFILE ? "opening a TCP stream (raise ulimit -n, or lower tcp_streams)"
                              : "opening a TCP stream");
}

// In constant time.
bool same(const TcpConnector::Token& a, const TcpConnector::Token& b) {
  unsigned difference = 0;
  for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
  return difference == 0;
}

}  // namespace

TcpConnector::TcpConnector(Group& group, const std::vector<int>& listeners,
                           std::vector<Address> addresses, int streams)
    : group_(group), addresses_(std::move(addresses)), traffic_(streams) {
  for (int fd : listeners) {
    const Descriptor& listener = listeners_.emplace_back(Descriptor::duplicate(fd));
    tune(listener);  // The sockets that it accepts inherit this.
    // The kernel keeps silent callers to itself, for this many seconds.
    set_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, 30);
  }
}

Descriptor TcpConnector::connect_to(int peer) {
  const Address& address = addresses_[peer];
  const auto target = resolve(address.ip, address.port), source = resolve(address.source_ip, 0);
  Descriptor socket(::socket(target->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  if (!socket) throw_socket_error();
  tune(socket);
  set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
  if (bind(socket.get(), source->ai_addr, source->ai_addrlen) != 0) throw_socket_error();
  if (connect(socket.get(), target->ai_addr, target->ai_addrlen) != 0 && errno != EINPROGRESS) {
    raise_disconnect(peer, errno);
  }
  return socket;
}

TcpConnector::Hello TcpConnector::hello(int peer, Purpose purpose, int stream) const {
  return {addresses_[peer].token, group_.rank(), purpose, static_cast<uint16_t>(stream)};
}

Descriptor TcpConnector::accept_from(int peer, Purpose purpose, int stream, bool urgent) {
  std::lock_guard lock(mutex_);
  if (urgent || Clock::now() - last_look_ >= kLookEvery) {
    accept_pending();
    last_look_ = Clock::now();
  }
  const auto found = accepted_.find({peer, purpose, stream});
  return found == accepted_.end() ? Descriptor() : std::move(found->second);
}

void TcpConnector::close() {
  std::lock_guard lock(mutex_);
  listeners_.clear();
  pending_.clear();
  accepted_.clear();
}

void TcpConnector::accept_pending() {
  std::erase_if(pending_, [&](PendingConnection& connection) { return read_hello(connection); });
  for (const Descriptor& listener : listeners_) {
    // Bounded, so that a flood of callers cannot keep this rank here.
    for (size_t i = 0; i < kMostPending; ++i) {
      PendingConnection caller{
          Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC))};
      if (!caller.socket) {
        if (errno != EMFILE && errno != ENFILE) break;
        if (pending_.empty()) throw_socket_error();
        pending_.pop_front();
      } else if (!read_hello(caller)) {
        if (pending_.size() == kMostPending) pending_.pop_front();
        pending_.push_back(std::move(caller));
      }
    }
  }
}

// Returns whether it has been dealt with: given a slot, or found to be none of ours.
bool TcpConnector::read_hello(PendingConnection& connection) {
  Hello& hello = connection.hello;
  const ssize_t got =
      recv(connection.socket.get(), reinterpret_cast<char*>(&hello) + connection.heard,
           sizeof hello - connection.heard, 0);
  if (got <= 0) return got == 0 || (errno != EAGAIN && errno != EINTR);
  if ((connection.heard += got) < sizeof hello) return false;
  if (same(hello.token, addresses_[group_.rank()].token) && hello.rank >= 0 &&
      hello.rank < group_.size() && hello.purpose <= Purpose::Messages &&
      hello.stream < streams()) {
    accepted_.try_emplace({hello.rank, hello.purpose, hello.stream}, std::move(connection.socket));
  }
  return true;
}

void TcpConnector::diagnose_disconnect(int peer, int error) {
  for (const auto start = Clock::now(); Clock::now() - start < kExplanationTime;) {
    group_.check();
    if (group_.presence(peer) != Presence::Here) return;
    std::this_thread::sleep_for(Seconds(0.001));
  }
  // Either end may be at fault, and the other end may be the first to say so.
  std::vector<int> ends = {group_.world_rank(), group_.world_ranks()[peer]};
  const Address& address = addresses_[peer];
  group_.fail({Failure::Kind::PeerLost, ends,
               "a TCP stream between " + name_ranks({ends[0]}) + " at " + address.source_ip +
                   " and " + name_ranks({ends[1]}) + " at " + address.ip + " port " +
                   std::to_string(address.port) + " failed (" +
                   (error ? std::strerror(error) : "it was closed") +
                   "): check the network and firewalls between their hosts"});
  group_.raise();
}

void TcpConnector::raise_disconnect(int peer, int error) {
  diagnose_disconnect(peer, error);
  const std::vector<int> gone = {group_.world_ranks()[peer]};
  group_.fail({Failure::Kind::PeerLost, gone,
               name_ranks(gone) + " exited or closed the communicator while " +
                   name_ranks({group_.world_rank()}) + " still needed it"});
  group_.raise();
}

}  // namespace mixcomm
