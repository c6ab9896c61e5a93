#pragma once

#include <condition_variable>
#include <list>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "control/group.h"
#include "native/matching_engine.h"

namespace mixcomm {

// Keeps a mailbox moving: on the thread that waits for a transfer if there is one, else on a
// thread of its own. Thread-safe.
class Courier {
 public:
  // Transfers that are in flight together.
  using Batch = std::vector<Transfer>;

  Courier(std::byte* memory, Group& group, const Layout& layout, Switchboard* switchboard,
          bool crowded);
  ~Courier();

  // `unattended` says that the caller will not wait at once.
  void post(const std::shared_ptr<Batch>& batch, bool unattended);
  bool is_completed(const Batch& batch);
  bool wait(const Batch& batch, std::optional<Seconds> limit);

  bool is_idle();
  // Gives up the receives that nothing has matched.
  void stop_receiving();
  // Delivers what has been sent.
  void flush();
  // After this, no transfer is pending and the shared memory is not touched again.
  void stop();

 private:
  template <class Ready, class BeforeNap>
  void await(Ready&& ready, BeforeNap&& before_nap);
  bool advance();
  void serve();
  void fail_if_deserted(const Batch& batch);
  void blame_deserters(std::vector<int> peers, const std::string& what);
  StalledTransfer describe(const Batch& batch) const;
  std::vector<int> possible_peers(const Transfer& transfer) const;

  Group& group_;
  const bool crowded_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Mailbox mailbox_;
  std::list<std::shared_ptr<Batch>> in_flight_;
  int waiters_ = 0;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace mixcomm
