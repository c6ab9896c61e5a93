#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "control/status_poll.h"
#include "control/waits.h"

namespace mixcomm {

class Group;

// Notices, on the control thread, that this rank has waited long, asks the peers where they are,
// and warns or fails the group. So no call reads a clock, and every backend is covered alike.
class Watchdog {
 public:
  // How long a mismatch waits for the call sites. A rank that holds the GIL cannot tell its own.
  static constexpr Seconds kCallSiteTime{0.3};

  Watchdog(Group& group, Seconds timeout);

  Seconds timeout() const { return timeout_; }
  // It also holds for a wait that has begun.
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  // A backend has seen the ranks disagree on this call.
  void dispute(uint32_t number);
  // Fails the group for `mismatch`, with the call sites that the ranks tell in time.
  void report(Failure mismatch);
  // Fails the group unless `pending` expires within `limit`. Until then no wait times out sooner.
  void add_deadline(Seconds limit, std::weak_ptr<void> pending);

  // The rest is for the control thread.
  void on_frame(int from, Frame frame);
  void tick(Seconds elapsed);
  // The ranks that have said that they have not entered a stalled call.
  std::vector<int> absent_from(uint32_t number) const { return poll_.absent_from(number); }

 private:
  struct CallDeadline {
    Seconds limit;
    Deadline deadline;
    std::weak_ptr<void> pending;
  };

  std::optional<Seconds> take_missed_deadline();
  void end_process_if_stuck(Seconds elapsed);
  void watch(Seconds elapsed, const std::optional<Wait>& wait, std::optional<uint32_t> disputed);
  bool look_for_mismatch(uint32_t number, bool certain, Seconds elapsed);
  void fail_with_call_sites(Failure mismatch);
  void warn_or_time_out(const Wait& wait);

  Group& group_;
  std::atomic<Seconds> timeout_;

  std::mutex mutex_;
  std::optional<uint32_t> disputed_;
  std::optional<Failure> reported_;
  std::vector<CallDeadline> deadlines_;

  StatusPoll poll_;
  Seconds stuck_for_{};
  Seconds since_mismatch_{};
  std::optional<Deadline> call_sites_due_;

  uint64_t wait_id_ = 0;
  Seconds limit_{};  // the timeout, or a call's own if that is longer
  Seconds waited_{};
  Seconds next_report_{};  // a warning, and then the timeout
  bool asked_everyone_ = false;
  bool in_grace_ = false;
};

}  // namespace mixcomm
