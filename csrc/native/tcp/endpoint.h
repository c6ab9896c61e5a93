#pragma once

#include <vector>

#include "control/group.h"
#include "native/tcp/connector.h"

namespace mixcomm {

// What one communicator's TCP channels have in common.
class TcpEndpoint {
 public:
  TcpEndpoint(Group& group, BackendId backend, int streams)
      : group_(group), backend_(backend), traffic_(streams) {}

  Group& group() const { return group_; }
  BackendId backend() const { return backend_; }
  int streams() const { return traffic_.size(); }
  std::vector<Traffic>& traffic() { return traffic_; }

  // Waits a little for the control mesh to explain a broken stream. Returns if the reason is that
  // `peer` is closing, and else throws the group's failure.
  void diagnose_disconnect(int peer, const TcpConnector::Address& address, int error);
  // Throws, since what this rank needs of `peer` will not happen.
  [[noreturn]] void raise_disconnect(int peer, const TcpConnector::Address& address, int error);

 private:
  Group& group_;
  const BackendId backend_;
  std::vector<Traffic> traffic_;
};

}  // namespace mixcomm
