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
    camp->ranks.insert(std::ranges::upper_bound(camp->ranks, rank), rank);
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

// Says in words what differs, where the calls show it only as a checksum.
std::string explain_digests(std::vector<Signature> calls) {
  if (calls[0].op == Op::AllToAll) return "";
  for (Signature& call : calls) call.counts_digest = 0;
  if (std::ranges::count(calls, calls[0]) != std::ssize(calls)) return "";
  return calls[0].op == Op::AllReduce
             ? "\n  Their lists differ in the tensors' sizes, dtypes or order."
             : "\n  Their counts differ: every rank must pass the same list.";
}

std::string at_place(const Witness& witness) {
  return witness.place && !witness.place->empty() ? " at " + *witness.place : "";
}

// Whether no rank can have finished `call` before all had entered it.
bool needs_everyone(const Signature& call) {
  const bool launched = call.backend == BackendId::Nccl || call.backend == BackendId::TorchNccl;
  const bool moves_nothing = call.op > Op::Barrier && call.count == 0;
  return !call.rejected && call.root == Signature::kNoRoot && !launched && !moves_nothing;
}

// What is known of a rank that does not answer: its earlier answers, or our own finished calls.
std::string last_seen(const Witness& silent, const Witness& self) {
  const Signature* last = silent.position ? &silent.position->last : nullptr;
  for (uint32_t back = 2; !last && self.position && back <= Position::kWindow; ++back) {
    const Signature* call = self.position->find(self.position->next - back);
    if (call && needs_everyone(*call)) last = call;
  }
  if (!last) return "";
  return last->op == Op::Init
             ? ", last seen in init"
             : ", last seen in " + name_call(last->number) + ", " + last->describe();
}

std::string whereabouts(const Witness& witness, const Witness& self) {
  if (!witness.answered) return "no answer (stopped, frozen or cut off)" + last_seen(witness, self);
  const Signature& last = witness.position->last;
  const std::string now =
      (witness.position->is_waiting ? "alive and waiting" : "alive") + at_place(witness);
  if (last.op == Op::Init) return now + ", with no collective made yet";
  return now + ", last entered " + name_call(last.number) + ", " + last.describe();
}

// `awaited` are the ranks that this one needs. Those that wait too are probably victims: of a
// silent rank anywhere in the group, or else of an awaited one that is busy with something else.
Stall explain(std::span<const Witness> witnesses, int me, const std::vector<int>& awaited,
              const std::string& what, Seconds waited) {
  std::vector<int> silent, busy, all;
  Camps listed;
  for (int rank : awaited) {
    const Witness& witness = witnesses[rank];
    listed.add(whereabouts(witness, witnesses[me]), witness.world_rank);
    all.push_back(witness.world_rank);
    if (!witness.answered) {
      silent.push_back(witness.world_rank);
    } else if (!witness.position->is_waiting) {
      busy.push_back(witness.world_rank);
    }
  }
  for (const Witness& witness : witnesses) {
    if (witness.answered || !busy.empty() || std::ranges::count(all, witness.world_rank)) continue;
    listed.add(whereabouts(witness, witnesses[me]), witness.world_rank);
    silent.push_back(witness.world_rank);
  }
  std::vector<int> blamed = !silent.empty() ? silent : !busy.empty() ? busy : all;
  std::ranges::sort(blamed);
  std::string message = what + " has waited " + format_seconds(waited) + " for " +
                        name_ranks(blamed) + ":" + listed.list();
  if (const std::string place = at_place(witnesses[me]); !place.empty()) {
    message += "\n  " + name_ranks({witnesses[me].world_rank}) + " waits" + place;
  }
  return {{Failure::Kind::Timeout, blamed, message}, silent.empty() && busy.empty()};
}

}  // namespace

std::optional<Failure> find_mismatch(std::span<const Witness> witnesses, uint32_t number) {
  for (uint32_t at = number - Position::kWindow + 1; at != number + 1; ++at) {
    Camps camps;
    std::vector<Signature> calls;
    for (const Witness& witness : witnesses) {
      if (const Signature* call = witness.position ? witness.position->find(at) : nullptr) {
        camps.add(call->describe(), witness.world_rank);
        calls.push_back(*call);
      }
    }
    if (camps.size() < 2) continue;
    std::vector<int> odd = camps.ranks(camps.ranks().size() / 2);
    std::string message = "ranks disagree on " + name_call(at);
    if (odd.size() < camps.ranks().size()) message += ", with " + name_ranks(odd) + " out of line";
    message = message + ":" + camps.list() + explain_digests(std::move(calls));
    return Failure{Failure::Kind::Mismatch, std::move(odd), message};
  }
  return std::nullopt;
}

Stall explain_stalled_call(std::span<const Witness> witnesses, int me, const Signature& call,
                           Seconds waited) {
  std::vector<int> absent;
  for (int rank = 0; rank < std::ssize(witnesses); ++rank) {
    const Witness& witness = witnesses[rank];
    if (!witness.answered || !witness.position->has_entered(call.number)) absent.push_back(rank);
  }
  const std::string what = name_call(call.number) + ", " + call.describe() + ",";
  if (!absent.empty()) return explain(witnesses, me, absent, what, waited);
  Camps all;
  for (const Witness& witness : witnesses) {
    all.add(whereabouts(witness, witnesses[me]), witness.world_rank);
  }
  return {{Failure::Kind::Timeout, all.ranks(),
           what + " has waited " + format_seconds(waited) +
               " although every rank entered it:" + all.list()},
          false};
}

Stall explain_stalled_transfer(std::span<const Witness> witnesses, int me,
                               const StalledTransfer& transfer, Seconds waited) {
  return explain(witnesses, me, transfer.peers, transfer.description, waited);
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
