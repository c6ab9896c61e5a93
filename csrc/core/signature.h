#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

#include "core/backend_id.h"
#include "core/dtype.h"

namespace mixcomm {

enum class Op : uint8_t {
  Init,
  Split,
  Empty,
  LogSummary,
  Barrier,
  AllReduce,
  Reduce,
  Broadcast,
  AllGather,
  ReduceScatter,
  AllToAll,
  Gather,
  Scatter,
  Send,
  Recv,
};
inline constexpr std::string_view kOpNames[] = {
    "init",       "split",  "empty",     "log_summary", "barrier",
    "all_reduce", "reduce", "broadcast", "all_gather",  "reduce_scatter",
    "all_to_all", "gather", "scatter",   "send",        "recv"};

enum class Reduction : uint8_t { None, Sum, Avg, Prod, Min, Max, BAnd, BOr, BXor };
inline constexpr std::string_view kReductionNames[] = {"none", "sum",  "avg", "prod", "min",
                                                       "max",  "band", "bor", "bxor"};

// The name of an enumerator, which may have come off the wire.
template <class Enum, size_t N>
std::string name_in(const std::string_view (&names)[N], Enum value) {
  const auto index = static_cast<size_t>(value);
  return std::string(index < N ? names[index] : "?");
}

// What all ranks must agree on for one collective.
struct Signature {
  static constexpr int32_t kNoRoot = -1;

  uint64_t count = 0;  // elements in the whole; 0 for an uneven all_to_all, which has no whole
  DType dtype;
  uint32_t number = 0;         // the call's place in its communicator's order, modulo 2^32
  uint32_t counts_digest = 0;  // 0 when the parts are even
  int32_t root = kNoRoot;
  Op op = Op::Init;
  Reduction reduction = Reduction::None;
  BackendId backend = BackendId::None;
  uint8_t rejected = 0;  // its arguments were refused, so it only holds its place

  bool operator==(const Signature&) const = default;
  // Such as "all_reduce(float32[4], op=sum) on native".
  std::string describe() const;
};
static_assert(sizeof(Signature) == 32 && std::has_unique_object_representations_v<Signature>);

// Whether call `a` comes before call `b`. Ranks are never 2^31 calls apart.
inline bool precedes(uint32_t a, uint32_t b) { return static_cast<int32_t>(a - b) < 0; }

// Such as "float32[4]".
std::string describe_elements(DType dtype, uint64_t count);

}  // namespace mixcomm
