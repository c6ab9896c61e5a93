#include "native/tcp/connector.h"

namespace mixcomm {
namespace {

constexpr Seconds kLookEvery{50e-6};

}  // namespace

TcpConnector::TcpConnector(int rank, const std::vector<int>& listeners,
                           std::vector<Address> addresses, int streams)
    : rank_(rank), streams_(streams), addresses_(std::move(addresses)) {
  for (int fd : listeners) acceptor_.add(Descriptor::duplicate(fd));
}

TcpConnector::Hello TcpConnector::hello(int peer, Purpose purpose, int stream) const {
  return {addresses_[peer].token, rank_, purpose, static_cast<uint16_t>(stream)};
}

Descriptor TcpConnector::accept_from(int peer, Purpose purpose, int stream) {
  if (Clock::now() - last_look_.load() >= kLookEvery) accept_callers();
  const std::lock_guard lock(mutex_);
  const auto found = accepted_.find({peer, purpose, stream});
  return found == accepted_.end() ? Descriptor() : std::move(found->second);
}

void TcpConnector::accept_callers() {
  const std::lock_guard lock(mutex_);
  acceptor_.accept(addresses_[rank_].token, [&](const Hello& hello, Descriptor socket) {
    if (hello.rank >= 0 && hello.rank < std::ssize(addresses_) &&
        hello.purpose <= Purpose::Messages && hello.stream < streams_) {
      accepted_.try_emplace({hello.rank, hello.purpose, hello.stream}, std::move(socket));
    }
  });
  last_look_ = Clock::now();
}

void TcpConnector::close() {
  const std::lock_guard lock(mutex_);
  acceptor_.close();
  accepted_.clear();
}

}  // namespace mixcomm
