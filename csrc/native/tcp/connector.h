#pragma once

#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "core/wait.h"
#include "native/tcp/acceptor.h"

namespace mixcomm {

// Makes a rank's TCP streams, each when it is first needed. Thread-safe, and never blocks.
class TcpConnector {
 public:
  enum class Purpose : uint16_t { Collectives, Messages };

  // How to reach a peer. Tokens travel over the control mesh, whose ends have proved the key.
  struct Address {
    std::string ip, source_ip;
    int port = 0;
    Token token = {};
  };
  // The first bytes on a stream.
  struct Hello {
    Token token;
    int32_t rank;
    Purpose purpose;
    uint16_t stream;
  };

  // `addresses` is indexed by rank, and this rank's holds the token that its callers must give.
  TcpConnector(int rank, const std::vector<int>& listeners, std::vector<Address> addresses,
               int streams);

  int streams() const { return streams_; }
  const Address& address(int peer) const { return addresses_[peer]; }
  Hello hello(int peer, Purpose purpose, int stream) const;
  // The stream that `peer` has made, if it has come. It may be overlooked for a moment, since a
  // receive from any rank asks after every peer.
  Descriptor accept_from(int peer, Purpose purpose, int stream);
  // Takes callers off the listeners' queues, which strangers would otherwise fill.
  void accept_callers();
  void close();

 private:
  using Slot = std::tuple<int, Purpose, int>;

  const int rank_, streams_;
  const std::vector<Address> addresses_;

  std::mutex mutex_;
  Acceptor<Hello> acceptor_;
  std::map<Slot, Descriptor> accepted_;  // a slot stays once it is taken, so none is filled twice
  std::atomic<Clock::time_point> last_look_ = {};
};

}  // namespace mixcomm
