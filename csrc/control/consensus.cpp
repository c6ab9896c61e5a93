#include "control/consensus.h"

#include <utility>

namespace mixcomm {

using Stage = Consensus::Status::Stage;

Consensus::Consensus(int rank, int size) : rank_(rank), peers_(size) {
  own_.live.assign(size, true);
}

void Consensus::start(RankSet voters, bool vote) {
  voters_ = std::move(voters);
  own_.vote = vote;
  if (!has_withdrawn() && voters_[rank_]) {
    for (size_t rank = 0; rank < peers_.size(); ++rank) {
      own_.live[rank] = own_.live[rank] && voters_[rank] && !peers_[rank].is_dead;
    }
    announce();
  }
  advance();
}

void Consensus::receive(int from, Status status) {
  peers_[from].status = std::move(status);
  advance();
}

void Consensus::suspect(int rank) {
  if (outcome_ || !own_.live[rank] || rank == rank_) return;
  own_.live[rank] = false;
  if (has_started() && voters_[rank_]) announce();
  advance();
}

void Consensus::note_death(int rank) {
  peers_[rank].is_dead = true;
  advance();
}

void Consensus::withdraw() {
  if (has_withdrawn() || own_.stage == Stage::Decided) return;
  own_.live.assign(peers_.size(), false);
  announce();
}

std::vector<Consensus::Status> Consensus::take_outbox() { return std::exchange(outbox_, {}); }

// Those who might go on without us must be a minority, or there must be none. A dead rank with
// another lock counts against us, since it may have been part of their majority.
bool Consensus::has_quorum() const {
  int supporters = 0, rivals = 0, dead_rivals = 0;
  for (size_t rank = 0; rank < voters_.size(); ++rank) {
    if (!voters_[rank]) continue;
    const auto& [status, is_dead] = peers_[rank];
    if (own_.live[rank]) {
      ++supporters;
    } else if (!is_dead && (!status || status->live[rank])) {
      ++rivals;
    } else if (status && status->lock && status->lock != own_.lock) {
      ++dead_rivals;
    }
  }
  return supporters > (rivals ? rivals + dead_rivals : 0);
}

template <class Predicate>
bool Consensus::all_live_peers(Predicate predicate) const {
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const std::optional<Status>& status = peers_[rank].status;
    if (rank != rank_ && own_.live[rank] && !(status && predicate(*status))) return false;
  }
  return true;
}

void Consensus::advance() {
  if (!has_started() || outcome_) return;
  // A rank that dies while `Deciding` may have told only some, and the rest may decide otherwise.
  // A voter repairs that by telling everyone itself. Any other rank has to wait for `Decided`.
  const Stage enough = voters_[rank_] ? Stage::Deciding : Stage::Decided;
  for (const Peer& peer : peers_) {
    if (peer.status && peer.status->stage >= enough) return learn(*peer.status->lock);
  }
  if (has_withdrawn()) return;
  merge_statuses();
  if (!voters_[rank_] || !has_quorum()) return;
  if (!own_.lock && all_live_peers([&](const Status& peer) { return peer.live == own_.live; })) {
    lock({own_.live, own_.vote && all_live_peers([](const Status& peer) { return peer.vote; })});
  }
  const auto confirms = [&](const Status& peer) { return peer.stage == Stage::Confirmed; };
  if (own_.lock && all_live_peers(confirms)) learn(*own_.lock);
}

void Consensus::learn(const Outcome& outcome) {
  outcome_ = outcome;
  if (!voters_[rank_] || has_withdrawn()) return;
  if (!outcome.members[rank_] || own_.lock.value_or(outcome) != outcome) return withdraw();
  own_.lock = outcome_;
  for (Stage stage : {Stage::Deciding, Stage::Decided}) {
    own_.stage = stage;
    announce();
  }
}

// Ranks that have not given up on each other come to the same set, and never hold different locks.
void Consensus::merge_statuses() {
  const RankSet before = own_.live;
  const Outcome* offered = nullptr;
  for (int rank = 0; rank < std::ssize(peers_); ++rank) {
    const auto& [status, is_dead] = peers_[rank];
    if (rank == rank_ || !own_.live[rank]) continue;
    if (is_dead || (status && !status->live[voters_[rank_] ? rank_ : rank])) {
      own_.live[rank] = false;
    } else if (status && voters_[rank_]) {
      for (size_t each = 0; each < peers_.size(); ++each) {
        if (!status->live[each]) own_.live[each] = false;
      }
      if (status->lock) offered = &*status->lock;
    }
  }
  if (offered && !own_.lock) {
    lock(*offered);
  } else if (own_.live != before && voters_[rank_]) {
    announce();
  }
}

// It is sent twice. Whoever has the second knows that the first has gone to everyone, so that
// nobody can learn of this rank's death without learning of its lock.
void Consensus::lock(const Outcome& outcome) {
  own_.lock = outcome;
  for (Stage stage : {Stage::Locked, Stage::Confirmed}) {
    own_.stage = stage;
    announce();
  }
}

void Consensus::announce() { outbox_.push_back(own_); }

}  // namespace mixcomm
