#include "control/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "control/group.h"

namespace mixcomm {
namespace {

using Details = StatusPoll::Details;

// How long a call waits before we ask where the others are, and how often we ask again.
constexpr Seconds kAskEvery{0.5};
// Once ranks disagree, latecomers get this long to arrive, as they may settle who is the odd one.
constexpr Seconds kLatecomerTime{2};
constexpr Seconds kLatestWarning{60};
// A rank that waits for ranks that are waiting too lets them time out first: they know the cause.
constexpr Seconds kBystanderGrace{1.5};
// How long an uncancellable call gets to end by itself after the group has failed.
constexpr Seconds kUncancellableGrace{0.5};

}  // namespace

Watchdog::Watchdog(Group& group, Seconds timeout)
    : group_(group), timeout_(timeout), poll_(group) {}

void Watchdog::dispute(uint32_t number) {
  std::lock_guard lock(mutex_);
  disputed_ = number;
  ControlMesh::tick_now();
}

void Watchdog::report(Failure mismatch) {
  std::lock_guard lock(mutex_);
  if (!reported_) reported_ = std::move(mismatch);
  ControlMesh::tick_now();
}

void Watchdog::add_deadline(Seconds limit, std::weak_ptr<void> pending) {
  std::lock_guard lock(mutex_);
  deadlines_.push_back({limit, Deadline(limit), std::move(pending)});
}

void Watchdog::on_frame(int from, Frame frame) {
  if (call_sites_due_ && frame.type == Frame::Type::CallSite) ControlMesh::tick_now();
  poll_.on_frame(from, std::move(frame));
}

void Watchdog::tick(Seconds elapsed) {
  if (group_.failed()) return end_process_if_stuck(elapsed);
  if (group_.waits().missed_interrupt()) return group_.abort("was interrupted by Ctrl-C");
  poll_.send_details();
  std::unique_lock lock(mutex_);
  const std::optional<uint32_t> disputed = disputed_;
  const std::optional<Failure> reported = reported_;
  const std::optional<Seconds> missed = take_missed_deadline();
  limit_ = timeout_;
  for (const CallDeadline& call : deadlines_) limit_ = std::max(limit_, call.limit);
  lock.unlock();
  if (reported) return fail_with_call_sites(*reported);
  if (missed) {
    char seconds[32];
    std::snprintf(seconds, sizeof seconds, "%g s", missed->count());
    return group_.fail(
        {Failure::Cause::Timeout, group_.world_ranks(),
         "a call on " + name_ranks({group_.world_rank()}) + " did not end within its " + seconds});
  }
  watch(elapsed, group_.waits().oldest(), disputed);
}

std::optional<Seconds> Watchdog::take_missed_deadline() {
  std::erase_if(deadlines_, [](const CallDeadline& call) { return call.pending.expired(); });
  const auto missed = std::ranges::find_if(deadlines_, &Deadline::passed, &CallDeadline::deadline);
  return missed == deadlines_.end() ? std::nullopt : std::optional(missed->limit);
}

void Watchdog::end_process_if_stuck(Seconds elapsed) {
  if (!group_.waits().is_uncancellable()) return;
  if (stuck_for_ < kUncancellableGrace) return void(stuck_for_ += elapsed);
  const Failure& failure = group_.failure().cause();
  // Else the peers would blame this rank for dying.
  group_.failure().tell_peers();
  group_.channel().mesh()->fail_all(failure);
  std::fprintf(stderr,
               "mixcomm: %s: %s\nmixcomm: rank %d is in %s, which cannot be cancelled, so it ends "
               "the job\n",
               failure.error_class(), failure.message.c_str(), group_.world_rank(),
               group_.history().last().describe().c_str());
  _exit(1);
}

void Watchdog::watch(Seconds elapsed, const std::optional<Wait>& wait,
                     std::optional<uint32_t> disputed) {
  poll_.add_time(elapsed);
  if (disputed) {
    look_for_mismatch(*disputed, true, elapsed);
    return;
  }
  if (!wait) return;
  if (wait->id != std::exchange(wait_id_, wait->id)) {
    waited_ = since_mismatch_ = {};
    next_report_ = std::min(limit_ / 2, kLatestWarning);
    asked_everyone_ = in_grace_ = false;
    return;
  }
  waited_ += elapsed;
  if (!in_grace_) next_report_ = std::min(next_report_, limit_);
  // A stalled transfer, too, may stem from a collective that this rank left early.
  if (waited_ >= std::min(kAskEvery, next_report_) &&
      look_for_mismatch(wait->call.number, false, elapsed)) {
    return;
  }
  // Everyone is asked early, so that a silent rank does not delay the report.
  const Seconds ask_after = std::max(next_report_ - StatusPoll::kAnswerTime, next_report_ * 0.75);
  if (waited_ >= ask_after) warn_or_time_out(*wait);
}

// Returns whether there is one. It reports that once the evidence is in.
bool Watchdog::look_for_mismatch(uint32_t number, bool certain, Seconds elapsed) {
  // Once everyone has been asked, the time for their answers must go on running.
  if (poll_.asked_about() != number ||
      (poll_.since_question() >= kAskEvery && (certain || !asked_everyone_))) {
    poll_.ask(number, Details::None);
  }
  std::optional<Failure> mismatch = find_mismatch(poll_.peers(), number);
  if (!mismatch && !certain) return false;
  const bool out_of_time = since_mismatch_ >= kLatecomerTime;
  since_mismatch_ += elapsed;
  if (mismatch && (out_of_time || poll_.everyone_entered(number))) {
    report(std::move(*mismatch));
  } else if (out_of_time) {
    report({Failure::Cause::Mismatch, group_.world_ranks(),
            name_ranks(group_.world_ranks()) + " disagree on call " + std::to_string(number)});
  }
  return true;
}

void Watchdog::fail_with_call_sites(Failure mismatch) {
  if (!call_sites_due_) {
    call_sites_due_.emplace(kCallSiteTime);
    poll_.ask(group_.history().last().number, Details::CallSites);
  }
  if (poll_.has_all_call_sites() || call_sites_due_->passed()) {
    group_.fail(with_call_sites(std::move(mismatch), poll_.peers()));
  }
}

void Watchdog::warn_or_time_out(const Wait& wait) {
  if (!std::exchange(asked_everyone_, true))
    poll_.ask(wait.call.number, Details::CallSitesAndSurveys);
  if (waited_ < next_report_ || poll_.awaits_answers()) return;
  asked_everyone_ = false;

  const int me = group_.rank();
  const std::vector<LinkReport> links = poll_.sum_up_surveys();
  auto [failure, is_second_hand] =
      wait.transfer ? explain_stalled_transfer(poll_.peers(), links, me, *wait.transfer, waited_)
                    : explain_stalled_call(poll_.peers(), links, me, wait.call, waited_);
  if (waited_ >= limit_) {
    if (is_second_hand && !std::exchange(in_grace_, true)) {
      next_report_ = waited_ + kBystanderGrace;
      return;
    }
    failure.message = "timed out: " + failure.message;
    failure.is_timeout = true;
    group_.fail(std::move(failure));
    return;
  }
  next_report_ = limit_;
  std::fprintf(stderr, "mixcomm warning on rank %d (the timeout is %g s): %s\n",
               group_.world_rank(), limit_.count(), failure.message.c_str());
}

}  // namespace mixcomm
