// Turns what the ranks say about themselves into a failure that names the culprit.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "control/condition.h"
#include "control/history.h"
#include "core/failure.h"
#include "core/wait.h"

namespace mixcomm {

struct PeerStatus {
  int world_rank;
  std::optional<Position> position = {};      // absent until it answers
  bool answered = false;                      // whether it answered the latest question
  std::optional<std::string> call_site = {};  // its program's file and line, or empty if unknown
  std::optional<std::map<int, Condition>> survey = {};  // what it has found out about other ranks
  std::string host = {};
  Condition condition = Condition::Answers;
};

// What a rank on the host `from` has found out about one on the host `to`.
struct LinkReport {
  std::string from, to;
  Condition condition;
};

// The ranks to blame if their `statements` differ: all but a strict majority, if there is one.
std::vector<int> outside_majority(const std::map<int, std::string>& statements);

// The earliest call, up to `number`, on which the peers disagree.
std::optional<Failure> find_mismatch(std::span<const PeerStatus> peers, uint32_t number);

// Adds where the ranks are, as far as they have said.
Failure with_call_sites(Failure mismatch, std::span<const PeerStatus> peers);

struct Stall {
  Failure failure;
  bool is_second_hand;  // the ranks that it blames are all waiting for others in their turn
};

// Who keeps rank `me` waiting in collective `call`.
Stall explain_stalled_call(std::span<const PeerStatus> peers, std::span<const LinkReport> links,
                           int me, const Signature& call, Seconds waited);

// A send or receive, or a call on a GPU stream, that this rank waits for.
struct StalledTransfer {
  std::string description;
  std::vector<int> peers;                             // ranks in the group
  std::optional<uint32_t> collective = std::nullopt;  // its number, if it is one
};
Stall explain_stalled_transfer(std::span<const PeerStatus> peers, std::span<const LinkReport> links,
                               int me, const StalledTransfer& transfer, Seconds waited);

// For the peers that have not answered the heartbeats of `observer`.
Failure explain_silence(std::span<const PeerStatus> silent, const std::string& observer);

// `counts[r]` holds what rank r of an all_to_all sends to each rank, then what it expects of each.
std::optional<Failure> find_count_mismatch(std::span<const uint64_t* const> counts,
                                           std::span<const int> world_ranks, uint32_t number);

}  // namespace mixcomm
