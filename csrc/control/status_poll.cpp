#include "control/status_poll.h"

#include <algorithm>

#include "control/group.h"
#include "control/survey.h"
#include "control/wire.h"

namespace mixcomm {
namespace {

// A rank that has answered gets longer for its survey, which takes most of a second at a fault.
constexpr Seconds kSurveyTime{2};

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

StatusPoll::StatusPoll(Group& group) : group_(group) {
  for (int world_rank : group.world_ranks()) peers_.push_back({world_rank});
}

void StatusPoll::ask(uint32_t number, Details details) {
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

void StatusPoll::on_frame(int from, Frame frame) {
  std::string_view payload = frame.payload;
  if (frame.type == Frame::Type::CallSite) {
    peers_[from].call_site = std::move(frame.payload);
  } else if (frame.type == Frame::Type::Survey) {
    peers_[from].survey = decode(payload);
  } else if (frame.type == Frame::Type::Question) {
    if (const auto question = take<Question>(payload)) answer(from, *question);
  } else if (const auto position = take<Position>(payload)) {
    hear(from, *position);
  }
}

void StatusPoll::send_details() {
  send_call_site();
  send_survey();
}

bool StatusPoll::awaits_answers() const {
  return std::ranges::any_of(peers_, [&](const PeerStatus& peer) {
    if (peer.answered && !peer.survey) return since_question_ < kSurveyTime;
    return !(peer.answered && peer.call_site) && since_question_ < kAnswerTime;
  });
}

bool StatusPoll::has_all_call_sites() const {
  const auto has_told = [](const PeerStatus& peer) { return peer.call_site.has_value(); };
  return std::ranges::all_of(peers_, has_told);
}

bool StatusPoll::everyone_entered(uint32_t number) const {
  return std::ranges::all_of(peers_, [&](const PeerStatus& peer) {
    return peer.position && peer.position->has_entered(number);
  });
}

std::vector<int> StatusPoll::absent_from(uint32_t number) const {
  std::vector<int> absent;
  for (int rank = 0; asked_about_ == number && rank < group_.size(); ++rank) {
    const std::optional<Position>& position = peers_[rank].position;
    if (position && !position->has_entered(number)) absent.push_back(rank);
  }
  return absent;
}

std::vector<LinkReport> StatusPoll::sum_up_surveys() {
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

// This rank, and those that have left, answer without a message.
void StatusPoll::send_question(int rank, Question question) {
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

void StatusPoll::answer(int rank, Question question) {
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

void StatusPoll::hear(int rank, const Position& position) {
  if (position.question != question_) return;
  peers_[rank].position = position;
  peers_[rank].answered = true;
}

void StatusPoll::send_call_site() {
  const std::optional<std::string> site = sampler_.take();
  if (!site) return;
  for (int rank : std::exchange(want_call_site_, {})) {
    if (rank == group_.rank()) peers_[rank].call_site = site;
    group_.channel().send(rank, {Frame::Type::CallSite, *site});
  }
}

void StatusPoll::send_survey() {
  if (want_survey_.empty()) return;
  const Survey::Results* results = group_.channel().mesh()->survey().results();
  if (!results) return;
  for (int rank : std::exchange(want_survey_, {})) {
    if (rank == group_.rank()) peers_[rank].survey = *results;
    group_.channel().send(rank, {Frame::Type::Survey, encode(*results)});
  }
}

}  // namespace mixcomm
