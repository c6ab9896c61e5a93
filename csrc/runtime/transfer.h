#pragma once

#include <optional>
#include <string>

#include "control/group.h"
#include "core/buffer.h"

namespace mixcomm {

class Request;

// One send or receive, on any backend.
struct Transfer {
  static constexpr int kAnyPeer = Dependency::kAnyPeer;

  bool sending;
  int peer;  // a receive from any peer gets its sender here when it is matched
  int tag;
  Buffer buffer;
  Flat flat = {};
  uint64_t cost = 0;   // in FlowControl's credit
  bool eager = false;  // whether a send may leave before its receive is posted
  bool matched = false, ended = false;
  std::optional<CallRecorder::Entry> entry = {};

  // For the MatchingEngine.
  size_t moved = 0;
  uint32_t id = 0;
  uint64_t order = 0;
  uint64_t offer = 0;  // where the message lies in its sender's heap
  Transfer* next = nullptr;
  Request* request = nullptr;

  // Such as "recv(float32[4], tag=0)".
  std::string describe() const;
  Dependency dependency(std::function<bool(int)> is_drained) const;
  // For a receive.
  void match(Group& group, int sender);
  // Delivers what a receive has got, and completes its record. The buffers are left alive.
  void end(Group& group, bool succeeded);
};

}  // namespace mixcomm
