#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <vector>

#include "core/progress.h"
#include "native/matching_engine.h"
#include "runtime/request.h"

namespace mixcomm {

// Keeps a MatchingEngine moving: on a thread that waits for a transfer if there is one, and else
// on the progress thread. Thread-safe.
class P2pProgress {
 public:
  P2pProgress(Transport& transport, HostHeaps& heaps, Group& group, const Layout& layout,
              TcpEndpoint* endpoint, bool oversubscribed);

  // The transfers have begun. `owner` keeps this object alive.
  std::shared_ptr<Request> post(std::shared_ptr<void> owner, std::vector<Transfer> transfers,
                                bool async);
  // Completes a short transfer within the host, if that takes no more than a spin. This spares it
  // a request and the queues, which were a third of a round trip.
  bool try_at_once(Transfer& transfer);

  bool is_idle();
  // Gives up the receives that nothing has matched.
  void stop_receiving();
  // Finishes the transfers in flight, after which no more may come.
  void flush();
  // After this, no transfer is pending and the shared memory is not touched again.
  void stop();

 private:
  class Batch;

  // The mutex is held in these.
  bool advance();
  void blame_this_rank(const std::exception& error);
  void on_end(Transfer& transfer, bool succeeded);
  void fail_if_peer_lost(const Batch& batch);
  void wake_progress_thread(Seconds delay = {});

  void wait(Request& request, const Deadline& deadline);
  std::optional<Seconds> poll();

  Group& group_;
  const bool oversubscribed_;
  std::weak_ptr<P2pProgress> self_;
  std::mutex mutex_;
  MatchingEngine matching_;
  std::list<std::shared_ptr<Request>> in_flight_;
  bool stopped_ = false;

  std::shared_ptr<ProgressThread::Source> source_;
  Backoff backoff_;
  int waiters_ = 0;
  bool waiter_polled_ = false;  // since the progress thread last looked
};

}  // namespace mixcomm
