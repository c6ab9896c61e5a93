#include "native/tcp/endpoint.h"

#include <cstring>
#include <thread>

namespace mixcomm {
namespace {

// How long the control mesh gets to say that a peer has died or is closing.
constexpr Seconds kExplanationTime{0.5};

}  // namespace

void TcpEndpoint::diagnose_disconnect(int peer, const TcpConnector::Address& address, int error) {
  for (const auto start = Clock::now(); Clock::now() - start < kExplanationTime;) {
    group_.check();
    if (group_.presence(peer) != Presence::Here) return;
    std::this_thread::sleep_for(Seconds(0.001));
  }
  group_.membership().fail_link(
      peer, "a TCP stream",
      "failed (" + std::string(error ? std::strerror(error) : "it was closed") + ", at " +
          address.ip + " port " + std::to_string(address.port) + ")");
  group_.raise();
}

void TcpEndpoint::raise_disconnect(int peer, const TcpConnector::Address& address, int error) {
  diagnose_disconnect(peer, address, error);
  const std::vector<int> gone = {group_.world_ranks()[peer]};
  group_.fail({Failure::Cause::Exited, gone,
               name_ranks(gone) + " exited or closed the communicator while " +
                   name_ranks({group_.world_rank()}) + " still needed it"});
  group_.raise();
}

}  // namespace mixcomm
