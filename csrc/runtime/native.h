#pragma once

#include <memory>

#include "collectives/on_board.h"
#include "control/group.h"
#include "core/backend.h"
#include "runtime/courier.h"
#include "runtime/work.h"
#include "transport/mapping.h"

namespace mixcomm {

// The `native` backend: one file of shared memory per communicator, holding a board for the
// collectives and a mailbox for sends and receives.
class Native final : public Backend, public std::enable_shared_from_this<Native> {
 public:
  static size_t bytes_for(int ranks) { return Board::bytes_for(ranks) + Mailbox::bytes_for(ranks); }

  // `crowded` says that the host's ranks outnumber its cores.
  Native(std::shared_ptr<Group> group, int memory_fd, bool crowded);

  void run(const FlatCall& flat) override { collectives_.run(flat); }
  bool is_idle() override { return collectives_.last_call_confirmed() && courier_.is_idle(); }
  void stop_receiving() override { courier_.stop_receiving(); }
  void flush() override;
  void stop() override {
    courier_.stop();
    memory_.release();
  }

  // Starts the transfers, whose `flat` it sets. `unattended`: the caller will not wait at once.
  std::shared_ptr<Work> post(Courier::Batch batch, bool unattended);

 private:
  class TransferWork;

  const std::shared_ptr<Group> group_;
  Mapping memory_;
  BoardCollectives collectives_;
  Courier courier_;
};

}  // namespace mixcomm
