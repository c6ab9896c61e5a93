#pragma once

#include <array>
#include <cstdint>
#include <mutex>

#include "core/signature.h"
#include "core/wait.h"

namespace mixcomm {

struct Question {
  uint32_t id;
  uint32_t number;
  uint16_t wants_call_site;  // whether the program's file and line should follow the answer
  uint16_t wants_survey;     // and the results of a survey
};

// Where a rank stands, as told to a peer that asked about one call.
struct Position {
  static constexpr uint32_t kWindow = 16;

  uint32_t question = 0;
  uint32_t next = 0;        // the number of the first call that it has not entered
  uint64_t is_waiting = 0;  // for a peer, in any communicator
  Signature last;
  // The calls up to the one asked about, by number modulo kWindow, as far as it recalls them.
  std::array<Signature, kWindow> calls;

  bool has_entered(uint32_t number) const { return precedes(number, next); }
  const Signature* find(uint32_t number) const {
    const Signature& call = calls[number % kWindow];
    return has_entered(number) && call.number == number ? &call : nullptr;
  }
};

// Numbers a communicator's collectives and keeps the latest for the control thread to read.
class CallHistory {
 public:
  void add(Signature& signature) {
    std::lock_guard lock(mutex_);
    signature.number = next_++;
    ring_[signature.number % kLength] = signature;
  }

  uint32_t next() const {
    std::lock_guard lock(mutex_);
    return next_;
  }

  Signature last() const {
    std::lock_guard lock(mutex_);
    return ring_[(next_ - 1) % kLength];
  }

  Position position_at(uint32_t number) const {
    std::lock_guard lock(mutex_);
    Position position{0, next_, 0, ring_[(next_ - 1) % kLength], {}};
    for (uint32_t back = 0; back < Position::kWindow; ++back) {
      position.calls[(number - back) % Position::kWindow] = ring_[(number - back) % kLength];
    }
    return position;
  }

 private:
  static constexpr uint32_t kLength = 256;

  mutable SpinLock mutex_;
  uint32_t next_ = 0;
  std::array<Signature, kLength> ring_;
};

}  // namespace mixcomm
