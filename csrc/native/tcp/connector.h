#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "control/group.h"
#include "native/tcp/acceptor.h"

namespace mixcomm {

// Makes one communicator's TCP connections, each when it is first needed. Thread-safe, and never
// blocks, except to find out why a connection has broken.
class TcpConnector {
 public:
  enum class Purpose : uint16_t { Collectives, Messages };

  // How to reach a peer. Tokens travel over the control mesh, whose ends have proved the key.
  struct Address {
    std::string ip, source_ip;
    int port = 0;
    Token token = {};
  };
  // The first bytes on a connection.
  struct Hello {
    Token token;
    int32_t rank;
    Purpose purpose;
    uint16_t stream;
  };

  // `addresses` is indexed by rank, and this rank's holds the token that its callers must give.
  TcpConnector(Group& group, const std::vector<int>& listeners, std::vector<Address> addresses,
               int streams);

  int streams() const { return traffic_.size(); }
  Traffic& traffic(int stream) { return traffic_[stream]; }

  // Begins to connect. The caller sends `hello` once the socket can be written to.
  Descriptor connect_to(int peer);
  Hello hello(int peer, Purpose purpose, int stream) const;
  // The connection that `peer` has made, if it has come. Unless `urgent`, it may be overlooked
  // for a moment, since a receive from any rank asks after every peer.
  Descriptor accept_from(int peer, Purpose purpose, int stream, bool urgent = false);
  void close();

  // Waits a little for the control mesh to explain a broken connection. Returns if the reason
  // is that `peer` is closing, and else throws the group's failure.
  void diagnose_disconnect(int peer, int error);
  // Throws, since what this rank needs of `peer` will not happen.
  [[noreturn]] void raise_disconnect(int peer, int error);

 private:
  using Slot = std::tuple<int, Purpose, int>;

  void accept_pending();

  Group& group_;
  const std::vector<Address> addresses_;
  std::vector<Traffic> traffic_;

  std::mutex mutex_;
  Acceptor<Hello> acceptor_;
  std::map<Slot, Descriptor> accepted_;  // a slot stays once it is taken, so none is filled twice
  Clock::time_point last_look_;
};

}  // namespace mixcomm
