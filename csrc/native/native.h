#pragma once

#include <memory>

#include "control/group.h"
#include "native/p2p_progress.h"
#include "native/shm/collectives.h"
#include "native/shm/mapping.h"
#include "native/tcp/collectives.h"
#include "runtime/backend.h"
#include "runtime/request.h"

namespace mixcomm {

// The `native` and `tcp` backends. On each host a communicator has a segment of shared memory for
// its collectives, and each rank may have a heap of shared tensors. Sends and receives, and all
// that goes between hosts, use the Transport. For `tcp`, each rank is a host of its own.
class Native final : public Backend, public std::enable_shared_from_this<Native> {
 public:
  static size_t bytes_for(int ranks) {
    return ShmSegment::bytes_for(ranks) + HostHeaps::bytes_for(ranks);
  }

  // `oversubscribed` says that the host's ranks outnumber its cores. It is a user of `transport`
  // until it stops.
  Native(BackendId id, std::shared_ptr<Group> group, Layout layout, std::optional<int> memory_fd,
         bool oversubscribed, std::shared_ptr<Transport> transport);

  void run(const FlatCall& flat) override;
  std::shared_ptr<Request> post(std::vector<Transfer> transfers, bool async) override;
  int run_transfer(Transfer& transfer) override;
  bool peers_are_ready() override { return !network_ && shm_.peers_are_ready(); }
  bool is_idle() override { return is_confirmed() && p2p_.is_idle(); }
  bool works_in_place(Op op) const override { return op != Op::AllToAll || !network_; }
  void stop_receiving() override { p2p_.stop_receiving(); }
  void flush() override;
  void stop() override;

  HostHeaps& heaps() { return heaps_; }
  // Null on one host.
  TcpEndpoint* endpoint() const { return endpoint_.get(); }

 private:
  bool is_confirmed() const {
    return network_ ? network_->last_call_confirmed() : shm_.last_call_confirmed();
  }

  const Layout layout_;
  const std::shared_ptr<Transport> transport_;
  Transport::Use use_;
  const std::unique_ptr<TcpEndpoint> endpoint_;
  const int local_size_;
  Mapping memory_;
  HostHeaps heaps_;
  ShmCollectives shm_;
  std::optional<TcpCollectives> network_;
  P2pProgress p2p_;
};

}  // namespace mixcomm
