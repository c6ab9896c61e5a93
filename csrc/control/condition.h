#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace mixcomm {

// What one rank can find out about another.
enum class Condition : uint8_t {
  Answers,
  Silent,  // its host is up, and no more is known
  Unreachable,
  LosesFullPackets,
  // Only a rank on the same host can tell these.
  Stopped,
  Starved,
};

inline bool is_of_process(Condition condition) { return condition >= Condition::Stopped; }

// For a process on this host whose control thread does not answer.
Condition condition_of(pid_t process);

// Why a rank on `host` does not answer.
std::string describe(Condition condition, const std::string& host);

}  // namespace mixcomm
