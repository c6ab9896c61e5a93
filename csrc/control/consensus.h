// How ranks agree on who is left. It has no sockets and no clock, so tests/core/consensus.cpp can
// try every order of events. docs/architecture.md says why it is safe.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

namespace mixcomm {

// An entry for each rank of the group.
using RankSet = std::vector<bool>;

class Consensus {
 public:
  struct Outcome {
    RankSet members;
    bool unanimous;  // whether they all voted yes
    bool operator==(const Outcome&) const = default;
  };

  // A rank sends all of this to every peer, whenever any of it changes.
  struct Status {
    enum class Stage : uint8_t {
      Voted,
      Locked,     // it will accept no other outcome
      Confirmed,  // it has sent that lock to everyone
      Deciding,   // its lock is the outcome
      Decided,    // it has sent that news to everyone
    };
    Stage stage = Stage::Voted;
    bool vote = false;
    RankSet live;  // those whom it has not given up on; nobody, once it has withdrawn
    std::optional<Outcome> lock;
    bool operator==(const Status&) const = default;
  };

  struct Peer {
    std::optional<Status> status;  // its latest
    bool is_dead = false;
  };

  Consensus(int rank, int size);

  // All ranks name the same `voters`. Any other rank only learns the outcome.
  void start(RankSet voters, bool vote);
  void receive(int from, Status status);
  // Gives up on a rank that may be alive, and so may still gather a majority of its own.
  void suspect(int rank);
  // The rank will never act again, and all that it sent has been received.
  void note_death(int rank);
  // Promises never to act on an outcome, so that the others need not outnumber this rank.
  void withdraw();

  // To be sent to every peer, in order, and before the outcome is acted on.
  std::vector<Status> take_outbox();

  // What was decided, with or without this rank.
  const std::optional<Outcome>& outcome() const { return outcome_; }
  bool has_started() const { return !voters_.empty(); }
  bool has_withdrawn() const { return !own_.live[rank_]; }
  bool has_quorum() const;
  const Status& status() const { return own_; }
  const std::vector<Peer>& peers() const { return peers_; }

 private:
  void advance();
  void learn(const Outcome& outcome);
  void merge_statuses();
  void lock(const Outcome& outcome);
  void announce();
  template <class Predicate>
  bool all_live_peers(Predicate predicate) const;

  int rank_;
  RankSet voters_;
  Status own_;
  std::vector<Peer> peers_;
  std::optional<Outcome> outcome_;
  std::vector<Status> outbox_;
};

}  // namespace mixcomm
