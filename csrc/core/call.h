#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "core/buffer.h"
#include "core/signature.h"

namespace mixcomm {

// How a tensor's elements are dealt to the ranks, in bytes.
class Parts {
 public:
  // Even parts where `counts` is empty.
  Parts(const std::vector<size_t>& counts, const Signature& signature, int ranks) {
    const size_t size = signature.dtype.size();
    if (counts.empty()) {
      longest_ = signature.count / ranks * size;
      return;
    }
    ends_.reserve(counts.size());
    for (size_t count : counts) {
      ends_.push_back((ends_.empty() ? 0 : ends_.back()) + count * size);
      longest_ = std::max(longest_, count * size);
    }
  }

  // Parts of `longest` bytes, for as long as `total` bytes last.
  Parts(size_t total, size_t longest) : total_(total), longest_(longest) {}

  size_t offset(int rank) const {
    if (ends_.empty()) return std::min(total_, rank * longest_);
    return rank == 0 ? 0 : ends_[rank - 1];
  }
  size_t length(int rank) const { return offset(rank + 1) - offset(rank); }
  size_t longest() const { return longest_; }

 private:
  size_t total_ = SIZE_MAX;
  size_t longest_ = 0;
  std::vector<size_t> ends_;
};

// One rank's share of a collective, with its arguments already checked.
struct Call {
  Signature signature;
  std::optional<Buffer> out;  // absent where this rank only sends
  std::optional<Buffer> in;   // absent where it only receives; equal to `out` for a call in place
  // Elements per rank, empty when even. For all_to_all, `counts` are the ones sent.
  std::vector<size_t> counts;
  std::vector<size_t> recv_counts;
  std::vector<Buffer> fused;  // if any, an all_reduce of these, end to end, with no `out` or `in`
};

}  // namespace mixcomm
