#pragma once

#include <optional>
#include <vector>

#include "core/buffer.h"
#include "core/signature.h"

namespace mixcomm {

// One rank's share of a collective, with its arguments already checked.
struct Call {
  Signature signature;
  std::optional<Buffer> out;  // absent where this rank only sends
  std::optional<Buffer> in;   // absent where it only receives; equal to `out` for a call in place
  // Elements per rank, empty when even. For all_to_all, `counts` are the ones sent.
  std::vector<size_t> counts;
  std::vector<size_t> recv_counts;
  std::vector<Buffer> fused;  // if any, an all_reduce of these, end to end, with no `out` or `in`

  // Checks the tensors' sizes against each other and the counts, which are as the program gave
  // them, and completes the signature. Throws std::invalid_argument.
  void set_sizes(int rank, int ranks);

  // Whether one of its two flat tensors is exactly this rank's part of the other, or all of it.
  bool is_in_place(int rank, int ranks) const;

  // The GPU that holds its tensors, or -1.
  int device() const {
    if (!fused.empty()) return fused.front().device;
    return out ? out->device : in ? in->device : -1;
  }
};

}  // namespace mixcomm
