#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/signature.h"

namespace mixcomm {

// Some bytes of a tensor.
struct Extent {
  size_t offset = 0, length = 0;

  // Bytes `at` to `at + width` of it, as far as it reaches.
  Extent piece(size_t at, size_t width) const {
    at = std::min(at, length);
    return {offset + at, std::min(width, length - at)};
  }
};

// How a tensor's elements are dealt to the ranks, in bytes.
class Parts {
 public:
  Parts() = default;

  // Even parts where `counts` is empty.
  Parts(const std::vector<size_t>& counts, const Signature& signature, int ranks) {
    const size_t size = signature.dtype.size();
    if (counts.empty()) longest_ = signature.count / ranks * size;
    extents_.reserve(counts.size());
    for (size_t offset = 0; size_t count : counts) {
      add({offset, count * size});
      offset += count * size;
    }
  }

  // Nearly even parts of `total` bytes, which start on cache lines. Later ranks get none.
  Parts(size_t total, int ranks)
      : total_(total), longest_((total + 64 * ranks - 1) / (64 * ranks) * 64) {}

  // Gives the next rank a part that may lie anywhere.
  void add(Extent part) {
    extents_.push_back(part);
    longest_ = std::max(longest_, part.length);
  }

  Extent operator[](int rank) const {
    return extents_.empty() ? Extent{0, total_}.piece(rank * longest_, longest_) : extents_[rank];
  }
  size_t longest() const { return longest_; }

 private:
  size_t total_ = SIZE_MAX;
  size_t longest_ = 0;
  std::vector<Extent> extents_;
};

}  // namespace mixcomm
