#include "control/watchdog.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "control/group.h"
#include "control/survey.h"
#include "control/wire.h"

namespace mixcomm {
namespace {

// How long a call waits before we ask where the others are, and how often we ask again.
constexpr Seconds kAskEvery{0.5};
// A control thread that is silent for this long belongs to a stopped, starved or unreachable
// process.
constexpr Seconds kAnswerTime{1};
// A rank that has answered gets longer for its survey, which takes most of a second at a fault.
constexpr Seconds kSurveyTime{2};
// Once ranks disagree, latecomers get this long to arrive, as they may settle who is the odd one.
constexpr Seconds kLatecomerTime{2};
constexpr Seconds kLatestWarning{60};
// A rank that waits for ranks that are waiting too lets them time out first: they know the cause.
constexpr Seconds kBystanderGrace{1.5};
// How long an uncancellable call gets to end by itself after the group has failed.
constexpr Seconds kUncancellableGrace{0.5};

std::string encode(const Survey::Results& results) {
  std::string bytes;
  for (auto [rank, condition] : results) bytes += to_wire(rank) + to_wire(condition);
  return bytes;
}

Survey::Results decode(std::string_view bytes) {
  Survey::Results results;
  while (const std::optional<int> rank = take<int>(bytes)) {
    results[*rank] = take<Condition>(bytes).value_or(Condition::Answers);
  }
  return results;
}

}  // namespace

Watchdog::Watchdog(Group& group, Seconds timeout) : group_(group), timeout_(timeout) {
  for (int world_rank : group.world_ranks()) peers_.push_back({world_rank});
}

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
  std::string_view payload = frame.payload;
  if (frame.type == Frame::Type::CallSite) {
    peers_[from].call_site = std::move(frame.payload);
    if (call_sites_due_) ControlMesh::tick_now();
  } else if (frame.type == Frame::Type::Survey) {
    peers_[from].survey = decode(payload);
  } else if (frame.type == Frame::Type::Question) {
    if (const auto question = take<Question>(payload)) answer(from, *question);
  } else if (const auto position = take<Position>(payload)) {
    hear(from, *position);
  }
}

void Watchdog::tick(Seconds elapsed) {
  if (group_.failed()) return end_process_if_stuck(elapsed);
  if (group_.waits().missed_interrupt()) return group_.abort("was interrupted by Ctrl-C");
  send_call_site();
  send_survey();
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

std::vector<int> Watchdog::absent_from(uint32_t number) const {
  std::vector<int> absent;
  for (int rank = 0; asked_about_ == number && rank < group_.size(); ++rank) {
    const std::optional<Position>& position = peers_[rank].position;
    if (position && !position->has_entered(number)) absent.push_back(rank);
  }
  return absent;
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

// This rank, and those that have left, answer without a message.
void Watchdog::send_question(int rank, Question question) {
  if (rank == group_.rank()) return answer(rank, question);
  if (group_.presence(rank) != Presence::Left) {
    if (group_.channel().mesh()->is_backed_up(peers_[rank].world_rank) && !question.wants_call_site)
      return;
    return group_.channel().send(rank, {Frame::Type::Question, to_wire(question)});
  }
  Position position = group_.membership().close_message(rank).position;
  position.question = question.id;
  hear(rank, position);
  peers_[rank].call_site.emplace();
  peers_[rank].survey.emplace();
}

void Watchdog::answer(int rank, Question question) {
  Position position = group_.history().position_at(question.number);
  position.question = question.id;
  position.is_waiting = group_.channel().mesh()->anyone_waits();
  if (rank == group_.rank()) {
    hear(rank, position);
  } else {
    group_.channel().send(rank, {Frame::Type::Answer, to_wire(position)});
  }
  if (question.wants_survey) want_survey_.push_back(rank);
  if (!question.wants_call_site || std::ranges::count(want_call_site_, rank)) return;
  want_call_site_.push_back(rank);
  sampler_.start(group_.waits().caller());
}

void Watchdog::send_call_site() {
  const std::optional<std::string> site = sampler_.take();
  if (!site) return;
  for (int rank : std::exchange(want_call_site_, {})) {
    if (rank == group_.rank()) peers_[rank].call_site = site;
    group_.channel().send(rank, {Frame::Type::CallSite, *site});
  }
}

void Watchdog::send_survey() {
  if (want_survey_.empty()) return;
  const Survey::Results* results = group_.channel().mesh()->survey().results();
  if (!results) return;
  for (int rank : std::exchange(want_survey_, {})) {
    if (rank == group_.rank()) peers_[rank].survey = *results;
    group_.channel().send(rank, {Frame::Type::Survey, encode(*results)});
  }
}

void Watchdog::watch(Seconds elapsed, const std::optional<Wait>& wait,
                     std::optional<uint32_t> disputed) {
  since_question_ += elapsed;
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
  if (waited_ >= std::max(next_report_ - kAnswerTime, next_report_ * 0.75)) warn_or_time_out(*wait);
}

void Watchdog::hear(int rank, const Position& position) {
  if (position.question != question_) return;
  peers_[rank].position = position;
  peers_[rank].answered = true;
}

void Watchdog::ask(uint32_t number, Details details) {
  const bool everyone = details != Details::None;
  const bool new_subject = std::exchange(asked_about_, number) != number;
  if (new_subject || everyone) ++question_;
  since_question_ = {};
  for (int rank = 0; rank < group_.size(); ++rank) {
    PeerStatus& peer = peers_[rank];
    if (new_subject) peer.position.reset();
    if (new_subject || everyone) peer.answered = false;
    if (everyone) peer.call_site.reset();
    if (everyone) peer.survey.reset();
    if (!peer.answered || !peer.position->has_entered(number)) {
      send_question(rank, {question_, number, everyone, details == Details::CallSitesAndSurveys});
    }
  }
}

bool Watchdog::everyone_entered(uint32_t number) const {
  return std::ranges::all_of(peers_, [&](const PeerStatus& peer) {
    return peer.position && peer.position->has_entered(number);
  });
}

// Returns whether there is one. It reports that once the evidence is in.
bool Watchdog::look_for_mismatch(uint32_t number, bool certain, Seconds elapsed) {
  // Once everyone has been asked, the time for their answers must go on running.
  if (asked_about_ != number || (since_question_ >= kAskEvery && (certain || !asked_everyone_))) {
    ask(number, Details::None);
  }
  std::optional<Failure> mismatch = find_mismatch(peers_, number);
  if (!mismatch && !certain) return false;
  const bool out_of_time = since_mismatch_ >= kLatecomerTime;
  since_mismatch_ += elapsed;
  if (mismatch && (out_of_time || everyone_entered(number))) {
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
    ask(group_.history().last().number, Details::CallSites);
  }
  const auto has_told = [](const PeerStatus& peer) { return peer.call_site.has_value(); };
  if (std::ranges::all_of(peers_, has_told) || call_sites_due_->passed()) {
    group_.fail(with_call_sites(std::move(mismatch), peers_));
  }
}

bool Watchdog::awaits_answers() const {
  return std::ranges::any_of(peers_, [&](const PeerStatus& peer) {
    if (peer.answered && !peer.survey) return since_question_ < kSurveyTime;
    return !(peer.answered && peer.call_site) && since_question_ < kAnswerTime;
  });
}

// Notes each peer's host and condition, and returns what is known of the network.
std::vector<LinkReport> Watchdog::sum_up_surveys() {
  ControlMesh& mesh = *group_.channel().mesh();
  const std::string here = mesh.locations().host(group_.world_rank());
  std::vector<LinkReport> links;
  std::map<int, Condition> processes;
  for (PeerStatus& peer : peers_) {
    peer.host = mesh.locations().host(peer.world_rank);
    peer.condition = peer.answered ? Condition::Answers : mesh.condition_of_silent(peer.world_rank);
    links.push_back({here, peer.host, peer.condition});
    for (auto [rank, condition] : peer.survey.value_or(Survey::Results())) {
      if (is_of_process(condition)) processes[rank] = condition;
      links.push_back({peer.host, mesh.locations().host(rank), condition});
    }
  }
  for (PeerStatus& peer : peers_) {
    if (!peer.answered && processes.contains(peer.world_rank))
      peer.condition = processes[peer.world_rank];
  }
  return links;
}

void Watchdog::warn_or_time_out(const Wait& wait) {
  if (!std::exchange(asked_everyone_, true)) ask(wait.call.number, Details::CallSitesAndSurveys);
  if (waited_ < next_report_ || awaits_answers()) return;
  asked_everyone_ = false;

  const int me = group_.rank();
  const std::vector<LinkReport> links = sum_up_surveys();
  auto [failure, is_second_hand] =
      wait.transfer ? explain_stalled_transfer(peers_, links, me, *wait.transfer, waited_)
                    : explain_stalled_call(peers_, links, me, wait.call, waited_);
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
