#include "control/diagnosis.h"

#include <algorithm>
#include <cstdio>
#include <map>

namespace mixcomm {
namespace {

// Long lists help nobody; `.ranks` has them all.
constexpr size_t kMostListed = 8;

std::string name_call(uint32_t number) { return "call " + std::to_string(number); }

std::string format_seconds(Seconds seconds) {
  char text[32];
  std::snprintf(text, sizeof text, "%.1f s", seconds.count());
  return text;
}

// Ranks that have the same thing to say, in order of first appearance.
class Camps {
 public:
  void add(const std::string& statement, int rank) {
    auto camp = std::ranges::find(camps_, statement, &Camp::statement);
    if (camp == camps_.end()) camp = camps_.insert(camp, {statement, {}});
    camp->ranks.push_back(rank);
  }

  size_t size() const { return camps_.size(); }

  // Everyone, less a camp of more than `majority` ranks.
  std::vector<int> ranks(size_t majority = SIZE_MAX) const {
    std::vector<int> ranks;
    for (const Camp& camp : camps_) {
      if (camp.ranks.size() > majority) continue;
      ranks.insert(ranks.end(), camp.ranks.begin(), camp.ranks.end());
    }
    std::ranges::sort(ranks);
    return ranks;
  }

  std::string list() const {
    std::string text;
    for (size_t i = 0; i < std::min(size(), kMostListed); ++i) {
      text += "\n  " + name_ranks(camps_[i].ranks) + ": " + camps_[i].statement;
    }
    return size() > kMostListed ? text + "\n  ..." : text;
  }

 private:
  struct Camp {
    std::string statement;
    std::vector<int> ranks;
  };
  std::vector<Camp> camps_;
};

std::string whereabouts(const Witness& witness) {
  if (!witness.answered) return "no answer (stopped, frozen or cut off)";
  const Signature& last = witness.position->last;
  if (last.op == Op::Init) return "alive, with no collective made yet";
  return "alive, last entered " + name_call(last.number) + ", " + last.describe();
}

}  // namespace

std::optional<Failure> find_mismatch(std::span<const Witness> witnesses, uint32_t number) {
  for (uint32_t at = number - Position::kWindow + 1; at != number + 1; ++at) {
    Camps camps;
    for (const Witness& witness : witnesses) {
      if (const Signature* call = witness.position ? witness.position->find(at) : nullptr) {
        camps.add(call->describe(), witness.world_rank);
      }
    }
    if (camps.size() < 2) continue;
    std::vector<int> odd = camps.ranks(camps.ranks().size() / 2);
    std::string message = "ranks disagree on " + name_call(at);
    if (odd.size() < camps.ranks().size()) message += ", with " + name_ranks(odd) + " out of line";
    return Failure{Failure::Kind::Mismatch, std::move(odd), message + ":" + camps.list()};
  }
  return std::nullopt;
}

Failure explain_stalled_call(std::span<const Witness> witnesses, const Signature& call,
                             Seconds waited) {
  Camps absent, everyone;
  for (const Witness& witness : witnesses) {
    everyone.add(whereabouts(witness), witness.world_rank);
    if (!witness.answered || !witness.position->has_entered(call.number)) {
      absent.add(whereabouts(witness), witness.world_rank);
    }
  }
  const std::string message =
      name_call(call.number) + ", " + call.describe() + ", has waited " + format_seconds(waited);
  if (absent.size() == 0) {
    return {Failure::Kind::Timeout, everyone.ranks(),
            message + " although every rank entered it:" + everyone.list()};
  }
  return {Failure::Kind::Timeout, absent.ranks(),
          message + " for " + name_ranks(absent.ranks()) + ":" + absent.list()};
}

Failure explain_stalled_transfer(std::span<const Witness> witnesses,
                                 const StalledTransfer& transfer, Seconds waited) {
  Camps peers;
  for (int peer : transfer.peers) {
    peers.add(whereabouts(witnesses[peer]), witnesses[peer].world_rank);
  }
  return {Failure::Kind::Timeout, peers.ranks(),
          transfer.description + " has waited " + format_seconds(waited) + " for " +
              name_ranks(peers.ranks()) + ":" + peers.list()};
}

std::optional<Failure> find_count_mismatch(std::span<const uint64_t* const> counts,
                                           std::span<const int> world_ranks, uint32_t number) {
  const size_t size = counts.size();
  size_t disputes = 0;
  std::map<int, size_t> disputes_of;
  std::string details;
  for (size_t from = 0; from < size; ++from) {
    for (size_t to = 0; to < size; ++to) {
      const uint64_t sent = counts[from][to], expected = counts[to][size + from];
      if (sent == expected) continue;
      ++disputes_of[world_ranks[from]];
      if (to != from) ++disputes_of[world_ranks[to]];
      if (++disputes > kMostListed) continue;
      details += "\n  " + name_ranks({world_ranks[from]}) + " sends " + std::to_string(sent) +
                 " elements to " + name_ranks({world_ranks[to]}) + ", which expects " +
                 std::to_string(expected);
    }
  }
  if (disputes == 0) return std::nullopt;
  std::vector<int> involved, in_every_dispute;
  for (auto [rank, count] : disputes_of) {
    involved.push_back(rank);
    if (count == disputes) in_every_dispute.push_back(rank);
  }
  return Failure{
      Failure::Kind::Mismatch, in_every_dispute.empty() ? involved : in_every_dispute,
      "ranks disagree on the counts of " + name_call(number) + ", all_to_all:" + details};
}

}  // namespace mixcomm
