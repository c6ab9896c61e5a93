#pragma once

#include <chrono>
#include <cstdint>

#include "core/signature.h"
#include "core/wait.h"
#include "tracing/origin.h"

namespace mixcomm {

inline int64_t nanoseconds_now() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

// One call or wait of one rank. Trace files hold it as it lies in memory, so a change here is a
// new version of their format: see mixcomm/_tracing/records.py.
struct Record {
  enum class Kind : uint8_t { None, Call, Note, Wait };
  enum class Outcome : uint8_t { Unfinished, Done, Failed, Rejected };

  Kind kind = Kind::Call;
  Outcome outcome = Outcome::Unfinished;
  Op op = Op::Init;
  BackendId backend = BackendId::None;
  Scalar scalar = Scalar::Opaque;
  Reduction reduction = Reduction::None;
  bool on_gpu = false;
  bool uneven = false;  // an all_to_all whose size differs from rank to rank
  uint32_t number = 0;  // of a collective
  int32_t ranks = 0;
  uint64_t communicator = 0;
  uint64_t bytes = 0;
  int64_t entered = 0;
  int64_t ended = 0;
  int32_t peer = -1;  // or the root
  int32_t tag = 0;
  Origin origin = {};
};
static_assert(sizeof(Record) == 64);

}  // namespace mixcomm
