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

// The `native` and `tcp` backends. Each host has one file of shared memory per communicator,
// holding a segment for the collectives and ring buffers for sends and receives, and each rank may
// have a heap of shared tensors. Between hosts there is TCP. For `tcp`, each rank is a host of its
// own.
class Native final : public Backend, public std::enable_shared_from_this<Native> {
 public:
  static size_t bytes_for(int ranks) {
    return ShmSegment::bytes_for(ranks) + MatchingEngine::bytes_for(ranks) +
           HostHeaps::bytes_for(ranks);
  }

  // `oversubscribed` says that the host's ranks outnumber its cores. One host needs no `connector`.
  Native(BackendId id, std::shared_ptr<Group> group, Layout layout, std::optional<int> memory_fd,
         bool oversubscribed, std::unique_ptr<TcpConnector> connector);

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
  TcpConnector* connector() const { return connector_.get(); }

 private:
  bool is_confirmed() const {
    return network_ ? network_->last_call_confirmed() : shm_.last_call_confirmed();
  }

  const Layout layout_;
  const std::unique_ptr<TcpConnector> connector_;
  const int local_size_;
  Mapping memory_;
  HostHeaps heaps_;
  ShmCollectives shm_;
  std::optional<TcpCollectives> network_;
  P2pProgress p2p_;
};

}  // namespace mixcomm
