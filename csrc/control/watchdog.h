#pragma once

#include <optional>
#include <vector>

#include "control/diagnosis.h"

namespace mixcomm {

class Group;

// Notices, on the control thread, that this rank has waited long, asks the peers where they are,
// and warns or fails the group. So no call reads a clock, and every backend is covered alike.
class Watchdog {
 public:
  // What this rank is waiting for.
  struct Wait {
    uint64_t id;  // differs from one wait to the next
    Signature call;
    std::optional<StalledTransfer> transfer;  // if set, the wait is for this and not for `call`
  };

  Watchdog(Group& group, Seconds timeout);

  // `disputed` is a call on which a backend saw the ranks disagree.
  void tick(Seconds elapsed, const std::optional<Wait>& wait, std::optional<uint32_t> disputed);
  void hear(int rank, const Position& position);
  void hear_place(int rank, std::string place) { peers_[rank].place = std::move(place); }

 private:
  void ask(uint32_t number, bool everyone);
  bool everyone_entered(uint32_t number) const;
  bool look_for_mismatch(uint32_t number, bool certain, Seconds elapsed);
  void sound_alarm(const Wait& wait);

  Group& group_;
  const Seconds timeout_;
  std::vector<PeerStatus> peers_;
  uint32_t question_ = 0;
  std::optional<uint32_t> asked_about_;
  Seconds since_question_{};
  Seconds since_mismatch_{};

  uint64_t wait_id_ = 0;
  Seconds waited_{};
  Seconds next_alarm_{};  // a warning, and then the timeout
  bool roll_called_ = false;
  bool deferred_ = false;
};

}  // namespace mixcomm
