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

// Keeps a matching moving: on the thread that waits for a transfer if there is one, else on a
// thread of its own. Thread-safe.
class P2pProgress {
 public:
  // Transfers that are in flight together.
  using Batch = std::vector<Transfer>;

  P2pProgress(std::byte* memory, Group& group, const Layout& layout, TcpConnector* connector,
              bool oversubscribed);
  ~P2pProgress();

  // `async` says that the caller will not wait at once.
  void post(const std::shared_ptr<Batch>& batch, bool async);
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
  template <class Ready, class BeforeSleep>
  void await(Ready&& ready, BeforeSleep&& before_sleep);
  bool advance();
  void serve();
  void fail_if_peer_left(const Batch& batch);
  void blame_departed(std::vector<int> peers, const std::string& what);
  StalledTransfer describe(const Batch& batch) const;
  std::vector<int> possible_peers(const Transfer& transfer) const;

  Group& group_;
  const bool oversubscribed_;
  std::mutex mutex_;
  std::condition_variable changed_;
  MatchingEngine matching_;
  std::list<std::shared_ptr<Batch>> in_flight_;
  int waiters_ = 0;
  bool stopped_ = false;
  std::thread thread_;
};

}  // namespace mixcomm
