#include "native/tcp/connector.h"

#include <cstring>
#include <thread>

namespace mixcomm {
namespace {

constexpr Seconds kLookEvery{50e-6};
// How long the control mesh gets to say that a peer has died or is closing.
constexpr Seconds kExplanationTime{0.5};

}  // namespace

TcpConnector::TcpConnector(Group& group, const std::vector<int>& listeners,
                           std::vector<Address> addresses, int streams)
    : group_(group), addresses_(std::move(addresses)), traffic_(streams) {
  for (int fd : listeners) acceptor_.add(Descriptor::duplicate(fd));
}

Descriptor TcpConnector::connect_to(int peer) {
  const Address& address = addresses_[peer];
  Descriptor socket = bound_socket(address.source_ip);
  if (const int error = begin_connecting(socket, address.ip, address.port)) {
    raise_disconnect(peer, error);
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
  acceptor_.close();
  accepted_.clear();
}

void TcpConnector::accept_pending() {
  acceptor_.accept(addresses_[group_.rank()].token, [&](const Hello& hello, Descriptor socket) {
    if (hello.rank >= 0 && hello.rank < group_.size() && hello.purpose <= Purpose::Messages &&
        hello.stream < streams()) {
      accepted_.try_emplace({hello.rank, hello.purpose, hello.stream}, std::move(socket));
    }
  });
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
  group_.fail({Failure::Cause::Network, ends,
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
  group_.fail({Failure::Cause::Exited, gone,
               name_ranks(gone) + " exited or closed the communicator while " +
                   name_ranks({group_.world_rank()}) + " still needed it"});
  group_.raise();
}

}  // namespace mixcomm
