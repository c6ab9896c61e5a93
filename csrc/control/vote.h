#pragma once

#include <mutex>
#include <vector>

#include "control/channel.h"
#include "control/consensus.h"

namespace mixcomm {

// One consensus among a group's ranks, over the control mesh. It works after the group has failed.
// Whom to give up on, and when, is the caller's choice. Thread-safe.
class Vote {
 public:
  // A group votes once on whether it has formed, if `shrink` made it, and once on its successor.
  enum class Subject : uint8_t { Formation, Successor };

  // Where the vote stands, in ranks of the group.
  struct Tally {
    std::optional<std::vector<int>> members;  // once it is decided
    bool unanimous = false;
    bool has_withdrawn = false;
    bool has_quorum = false;
    std::vector<int> live;
    std::vector<int> absent;  // the live peers that have not voted
  };

  Vote(ControlChannel& channel, Subject subject);

  void cast(const std::vector<int>& voters, bool yes);
  void suspect(int rank);
  // Suspects a rank, and asks its control thread to withdraw it unless it has voted.
  void dismiss(int rank);
  void withdraw();
  // Returns early once the vote is decided.
  Tally wait(Seconds limit);

  // Ignores the frames of the other subject.
  void on_frame(int from, const Frame& frame);
  void on_disconnect(int rank, LinkEnd end);

 private:
  template <class Change>
  void apply(Change change);
  void note_death(int rank);
  Tally tally() const;

  ControlChannel& channel_;
  const Subject subject_;
  std::mutex mutex_;
  std::optional<Consensus> consensus_;  // most groups never need it
  Doorbell news_;
};

}  // namespace mixcomm
