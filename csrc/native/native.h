#pragma once

#include <memory>

#include "control/group.h"
#include "core/backend.h"
#include "native/p2p_progress.h"
#include "native/shm/collectives.h"
#include "native/shm/mapping.h"
#include "native/tcp/collectives.h"
#include "runtime/request.h"

namespace mixcomm {

// The `native` and `tcp` backends. Each host has one file of shared memory per communicator,
// holding a board for the collectives and a mailbox for sends and receives. Between hosts there
// is TCP. For `tcp`, each rank is a host of its own.
class Native final : public Backend, public std::enable_shared_from_this<Native> {
 public:
  static size_t bytes_for(int ranks) { return Board::bytes_for(ranks) + Mailbox::bytes_for(ranks); }

  // `crowded` says that the host's ranks outnumber its cores. One host needs no `switchboard`.
  Native(BackendId id, std::shared_ptr<Group> group, Layout layout, std::optional<int> memory_fd,
         bool crowded, std::unique_ptr<Switchboard> switchboard);

  void run(const FlatCall& flat) override;
  bool is_idle() override { return is_confirmed() && courier_.is_idle(); }
  bool works_in_place(Op op) const override { return op != Op::AllToAll || !network_; }
  void stop_receiving() override { courier_.stop_receiving(); }
  void flush() override;
  void stop() override;

  Switchboard* switchboard() const { return switchboard_.get(); }

  // Starts the transfers, whose `flat` it sets. `unattended`: the caller will not wait at once.
  std::shared_ptr<Work> post(Courier::Batch batch, bool unattended);

 private:
  class TransferWork;

  // Across hosts, every call hears from all ranks.
  bool is_confirmed() const { return network_ || board_.last_call_confirmed(); }

  const std::shared_ptr<Group> group_;
  const Layout layout_;
  const std::unique_ptr<Switchboard> switchboard_;
  const int local_size_;
  Mapping memory_;
  BoardCollectives board_;
  std::optional<NetworkCollectives> network_;
  Courier courier_;
};

}  // namespace mixcomm
