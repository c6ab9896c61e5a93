#include "native/shm/segment.h"

#include <algorithm>

namespace mixcomm {

// A lane, and the tensor's bytes on their way in and out, should stay in the L2 cache. Two ranks
// were fastest at 64 KiB; many ranks get narrower lanes, which bounds a rank's memory.
size_t Board::lane_bytes_for(int ranks) {
  constexpr size_t kWidest = 64 << 10, kAllOfOneRank = 1 << 20;
  return std::min(kWidest, round_up(kAllOfOneRank / ranks, kPage));
}

size_t Board::bytes_for(int ranks) {
  return round_up(ranks * sizeof(Desk), kPage) + ranks * kSlots * kSlotBytes +
         lane_bytes_for(ranks) * ranks * ranks;
}

Board::Board(std::byte* memory, Group& group, const Layout& layout, bool crowded)
    : group_(group),
      rank_(layout.local_rank(group.rank())),
      size_(layout.neighbours(group.rank()).size()),
      crowded_(crowded),
      lane_bytes_(lane_bytes_for(size_)),
      desks_(reinterpret_cast<Desk*>(memory)),
      slots_(memory + round_up(size_ * sizeof(Desk), kPage)),
      lanes_(slots_ + size_ * kSlots * kSlotBytes) {}

void Board::verify(uint64_t step) {
  const Signature& mine = signatures_[step % kHeaders];
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const Header& theirs = header(peer, step);
    wait_until([&] { return theirs.step.load(std::memory_order_acquire) == step; },
               desks_[peer].bell, crowded_, [&] { group_.check(); });
    if (theirs.signature != mine) group_.raise_mismatch(mine, theirs.signature);
  }
  verified_ = step;
}

}  // namespace mixcomm
