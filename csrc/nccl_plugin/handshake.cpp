#include "nccl_plugin/handshake.h"

#include <netdb.h>
#include <poll.h>

#include <algorithm>
#include <cstring>

#include "nccl_plugin/error.h"

namespace mixcomm::nccl {
namespace {

// The head start that a route has over the next, as for the control connections.
constexpr Seconds kRouteDelay{0.25};

// The address and the port of one end: `get_name` is getsockname or getpeername.
std::pair<std::string, int> end_of(const Descriptor& socket, decltype(getsockname) get_name) {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  char ip[NI_MAXHOST], port[NI_MAXSERV];
  if (get_name(socket.get(), address, &length) != 0 ||
      getnameinfo(address, length, ip, sizeof ip, port, sizeof port,
                  NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    throw_socket_error();
  }
  return {ip, std::atoi(port)};
}

// The receiving end's kernel probes a quiet stream, and fails it after `seconds` with no answer.
// The probes also show the sending end that this host lives: see Sender::check.
void keep_alive(const Descriptor& socket, int seconds) {
  const int interval = std::max(1, seconds / 6);
  set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, interval);
  set_option(socket, IPPROTO_TCP, TCP_KEEPCNT, seconds / interval - 1);
  set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
}

}  // namespace

Handle Handle::read(const void* bytes) {
  Handle handle;
  std::memcpy(&handle, bytes, sizeof handle);
  if (handle.magic != kMagic || handle.streams == 0) {
    throw Error(Result::InvalidUsage,
                "a peer does not use this version of the plugin: every rank must load the same");
  }
  return handle;
}

Listener::Listener(const Interfaces& interfaces, int streams, int silence_seconds) {
  std::memset(static_cast<void*>(&handle_), 0, sizeof handle_);  // Its padding travels too.
  handle_.magic = Handle::kMagic;
  handle_.streams = streams;
  handle_.silence_seconds = silence_seconds;
  if (getentropy(handle_.token.data(), handle_.token.size()) != 0) throw_errno("making a token");
  auto endpoint = handle_.endpoints.begin();
  for (const Address& address : interfaces.addresses) {
    try {
      Descriptor socket = bound_socket(address.subnet.ip.text());
      keep_alive(socket, silence_seconds);  // The streams inherit this, even before their accept.
      if (::listen(socket.get(), SOMAXCONN) != 0) throw_socket_error();
      endpoint->ip = address.subnet.ip;
      endpoint->port = end_of(socket, getsockname).second;
      acceptor_.add(std::move(socket));
      if (++endpoint == handle_.endpoints.end()) break;
    } catch (const std::system_error& error) {
      // A lesser address may have gone since `init`, or be an IPv6 one that is not ready.
      const bool is_first = endpoint == handle_.endpoints.begin();
      if (is_first || error.code() != std::errc::address_not_available) throw;
    }
  }
}

std::optional<Streams> Listener::poll() {
  acceptor_.accept(handle_.token, [&](const Hello& hello, Descriptor socket) {
    if (hello.stream >= hello.streams || hello.streams > handle_.streams) return;
    if (sockets_.empty()) {
      sockets_.resize(hello.streams);
      peer_ = end_of(socket, getpeername).first;
      deadline_ = Deadline(Seconds(handle_.silence_seconds));
    }
    if (hello.streams == sockets_.size() && !sockets_[hello.stream]) {
      sockets_[hello.stream] = std::move(socket);
    }
  });
  if (!sockets_.empty() && std::ranges::all_of(sockets_, &Descriptor::operator bool)) {
    deadline_ = Deadline(std::nullopt);
    return Streams{std::exchange(sockets_, {}), peer_, handle_.silence_seconds};
  }
  if (deadline_.passed()) {
    throw Error(Result::RemoteError, "only some of the TCP streams from " + peer_ + " arrived");
  }
  return std::nullopt;
}

Connector::Connector(const Interfaces& interfaces, int streams, const Handle& handle)
    : handle_(handle),
      streams_(std::min<int>(streams, handle.streams)),
      deadline_(Seconds(handle.silence_seconds)) {
  std::vector<Route> neighbours, others, own;
  for (const Handle::Endpoint& target : handle.endpoints) {
    std::vector<Subnet> subnets;
    for (const Address& address : interfaces.addresses) {
      if (address.subnet.ip.version == target.ip.version) subnets.push_back(address.subnet);
    }
    if (subnets.empty()) continue;
    const auto near = std::ranges::find_if(subnets, [&](auto& s) { return s.contains(target.ip); });
    const Ip source = near == subnets.end() ? subnets[0].ip : near->ip;
    const bool is_own = std::ranges::count(subnets, target.ip, &Subnet::ip);
    (is_own                  ? own
     : near == subnets.end() ? others
                             : neighbours)
        .push_back({interfaces.named ? source : Ip{source.version}, target});
  }
  untried_ = neighbours;
  untried_.insert(untried_.end(), others.begin(), others.end());
  // An address that both ends have, as docker0's often is, leads back to this host. That is right
  // only if the peer has no other.
  if (untried_.empty()) untried_ = own;
  if (untried_.empty()) {
    throw Error(Result::InvalidUsage, "the peer at " + handle.endpoints[0].ip.text() +
                                          " and this host have no IP version in common");
  }
}

std::optional<Streams> Connector::poll() {
  if (!has_route_ && !(has_route_ = find_route())) return std::nullopt;
  while (attempts_.size() < streams_) attempts_.push_back(attempt(attempts_[0].route));
  bool connected = true;
  for (Attempt& stream : attempts_) {
    connected &= stream.has_connected();
    if (stream.error) give_up();
  }
  if (!connected) {
    if (deadline_.passed()) give_up();
    return std::nullopt;
  }
  for (uint16_t index = 0; Attempt& stream : attempts_) {
    const Hello hello{handle_.token, index++, static_cast<uint16_t>(streams_)};
    if (send(stream.socket.get(), &hello, sizeof hello, MSG_NOSIGNAL) != sizeof hello) {
      stream.error = errno;
      give_up();
    }
  }
  Streams streams{{}, attempts_[0].route.target.ip.text(), handle_.silence_seconds};
  for (Attempt& stream : attempts_) streams.sockets.push_back(std::move(stream.socket));
  return streams;
}

bool Connector::Attempt::has_connected() {
  pollfd wanted{socket.get(), POLLOUT, 0};
  if (error || ::poll(&wanted, 1, 0) != 1) return false;
  socklen_t length = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  return !error;
}

Connector::Attempt Connector::attempt(const Route& route) const {
  Descriptor socket = bound_socket(route.source.text());
  const int error = begin_connecting(socket, route.target.ip.text(), route.target.port);
  return {route, std::move(socket), error};
}

// Tries the routes a moment apart. Returns whether one has connected, which alone is then kept.
bool Connector::find_route() {
  const auto found = std::ranges::find_if(attempts_, &Attempt::has_connected);
  if (found != attempts_.end()) {
    std::iter_swap(found, attempts_.begin());
    attempts_.resize(1);
    deadline_ = Deadline(Seconds(handle_.silence_seconds));
    return true;
  }
  const bool all_failed = std::ranges::all_of(attempts_, &Attempt::error);
  if (untried_.empty()) {
    if (all_failed || deadline_.passed()) give_up();
  } else if (all_failed || Clock::now() >= next_try_) {
    attempts_.push_back(attempt(untried_.front()));
    untried_.erase(untried_.begin());
    next_try_ = from_now(kRouteDelay);
  }
  return false;
}

void Connector::give_up() const {
  std::string tried;
  const auto describe = [&](const Attempt& attempt) {
    const auto& [ip, port] = attempt.route.target;
    tried += (tried.empty() ? "" : ", ") + ip.text() + " port " + std::to_string(port) + " (" +
             std::strerror(attempt.error ? attempt.error : ETIMEDOUT) + ")";
  };
  if (has_route_) {
    describe(*std::ranges::max_element(attempts_, {}, &Attempt::error));
  } else {
    std::ranges::for_each(attempts_, describe);
  }
  throw Error(Result::RemoteError,
              "cannot connect to the peer at " + tried +
                  ": check that it still runs, the firewalls, and MIXCOMM_INTERFACE");
}

}  // namespace mixcomm::nccl
