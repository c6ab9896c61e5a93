#pragma once

#include <optional>
#include <vector>

#include "control/diagnosis.h"
#include "control/mesh.h"
#include "control/stack_sampler.h"

namespace mixcomm {

class Group;

// Asks a group's ranks where they are, keeps their answers, and answers for this rank. For the
// control thread.
class StatusPoll {
 public:
  // A control thread that is silent for this long belongs to a stopped, starved or unreachable
  // process.
  static constexpr Seconds kAnswerTime{1};
  // Asking for any details also renews the answers that have come.
  enum class Details : uint8_t { None, CallSites, CallSitesAndSurveys };

  explicit StatusPoll(Group& group);

  void ask(uint32_t number, Details details);
  void on_frame(int from, Frame frame);
  // Sends this rank's call site and survey to those that have asked, once they are at hand.
  void send_details();
  void add_time(Seconds elapsed) { since_question_ += elapsed; }

  std::optional<uint32_t> asked_about() const { return asked_about_; }
  Seconds since_question() const { return since_question_; }
  std::span<const PeerStatus> peers() const { return peers_; }
  bool awaits_answers() const;
  bool has_all_call_sites() const;
  bool everyone_entered(uint32_t number) const;
  std::vector<int> absent_from(uint32_t number) const;
  // Notes each peer's host and condition, and returns what is known of the network.
  std::vector<LinkReport> sum_up_surveys();

 private:
  void send_question(int rank, Question question);
  void answer(int rank, Question question);
  void hear(int rank, const Position& position);
  void send_call_site();
  void send_survey();

  Group& group_;
  std::vector<PeerStatus> peers_;
  uint32_t question_ = 0;
  std::optional<uint32_t> asked_about_;
  Seconds since_question_{};

  StackSampler sampler_;
  std::vector<int> want_call_site_, want_survey_;
};

}  // namespace mixcomm
