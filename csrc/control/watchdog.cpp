#include "control/watchdog.h"

#include <algorithm>
#include <cstdio>

#include "control/group.h"

namespace mixcomm {
namespace {

// How long a call waits before we ask where the others are, and how often we ask again.
constexpr Seconds kAskEvery{0.5};
// A control thread that is silent for this long belongs to a stopped or unreachable process.
constexpr Seconds kAnswerTime{1};
// Once ranks disagree, latecomers get this long to arrive, as they may settle who is the odd one.
constexpr Seconds kLatecomerTime{2};
constexpr Seconds kLatestWarning{60};
// A rank that waits for ranks that are waiting too lets them time out first: they know the cause.
constexpr Seconds kDeference{1.5};

}  // namespace

Watchdog::Watchdog(Group& group, Seconds timeout) : group_(group), timeout_(timeout) {
  for (int world_rank : group.world_ranks()) peers_.push_back({world_rank, std::nullopt});
}

void Watchdog::tick(Seconds elapsed, const std::optional<Wait>& wait,
                    std::optional<uint32_t> disputed) {
  since_question_ += elapsed;
  if (disputed) {
    look_for_mismatch(*disputed, true, elapsed);
    return;
  }
  if (!wait) return;
  if (wait->id != std::exchange(wait_id_, wait->id)) {
    waited_ = since_mismatch_ = {};
    next_alarm_ = std::min(timeout_ / 2, kLatestWarning);
    roll_called_ = deferred_ = false;
    return;
  }
  waited_ += elapsed;
  // A stalled transfer, too, may stem from a collective that this rank left early.
  if (waited_ >= std::min(kAskEvery, next_alarm_) &&
      look_for_mismatch(wait->call.number, false, elapsed)) {
    return;
  }
  // The roll call starts early, so that a silent rank does not delay the alarm.
  if (waited_ >= std::max(next_alarm_ - kAnswerTime, next_alarm_ * 0.75)) sound_alarm(*wait);
}

void Watchdog::hear(int rank, const Position& position) {
  if (position.question != question_) return;
  peers_[rank].position = position;
  peers_[rank].answered = true;
}

void Watchdog::ask(uint32_t number, bool everyone) {
  const bool new_subject = std::exchange(asked_about_, number) != number;
  if (new_subject || everyone) ++question_;
  since_question_ = {};
  for (int rank = 0; rank < group_.size(); ++rank) {
    PeerStatus& peer = peers_[rank];
    if (new_subject) peer.position.reset();
    if (new_subject || everyone) peer.answered = false;
    if (everyone) peer.place.reset();
    if (!peer.answered || !peer.position->has_entered(number)) {
      group_.ask(rank, {question_, number, everyone});
    }
  }
}

bool Watchdog::everyone_entered(uint32_t number) const {
  return std::ranges::all_of(peers_, [&](const PeerStatus& peer) {
    return peer.position && peer.position->has_entered(number);
  });
}

// Returns whether there is one. It fails the group once the evidence is in.
bool Watchdog::look_for_mismatch(uint32_t number, bool certain, Seconds elapsed) {
  // A roll call's clock is left running.
  if (asked_about_ != number || (since_question_ >= kAskEvery && (certain || !roll_called_))) {
    ask(number, false);
  }
  std::optional<Failure> mismatch = find_mismatch(peers_, number);
  if (!mismatch && !certain) return false;
  const bool out_of_time = since_mismatch_ >= kLatecomerTime;
  since_mismatch_ += elapsed;
  if (mismatch && (out_of_time || everyone_entered(number))) {
    group_.fail(std::move(*mismatch));
  } else if (out_of_time) {
    group_.fail({Failure::Kind::Mismatch, group_.world_ranks(),
                 name_ranks(group_.world_ranks()) + " disagree on call " + std::to_string(number)});
  }
  return true;
}

void Watchdog::sound_alarm(const Wait& wait) {
  if (!std::exchange(roll_called_, true)) ask(wait.call.number, true);
  const bool all_answered = std::ranges::all_of(
      peers_, [](const PeerStatus& peer) { return peer.answered && peer.place; });
  if (waited_ < next_alarm_ || (!all_answered && since_question_ < kAnswerTime)) return;
  roll_called_ = false;

  const int me = group_.rank();
  auto [failure, is_second_hand] =
      wait.transfer ? explain_stalled_transfer(peers_, me, *wait.transfer, waited_)
                    : explain_stalled_call(peers_, me, wait.call, waited_);
  if (waited_ >= timeout_) {
    if (is_second_hand && !std::exchange(deferred_, true)) {
      next_alarm_ = waited_ + kDeference;
      return;
    }
    failure.message = "timed out: " + failure.message;
    group_.fail(std::move(failure));
    return;
  }
  next_alarm_ = timeout_;
  std::fprintf(stderr, "mixcomm warning on rank %d (the timeout is %g s): %s\n",
               group_.world_rank(), timeout_.count(), failure.message.c_str());
}

}  // namespace mixcomm
