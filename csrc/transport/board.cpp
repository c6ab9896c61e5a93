#include "transport/board.h"

namespace mixcomm {

size_t Board::bytes_for(int ranks) {
  return round_up(ranks * sizeof(Desk), kPage) + ranks * kSlots * kSlotBytes;
}

Board::Board(std::byte* memory, Group& group, bool crowded)
    : group_(group),
      rank_(group.rank()),
      crowded_(crowded),
      desks_(reinterpret_cast<Desk*>(memory)),
      slots_(memory + round_up(group.size() * sizeof(Desk), kPage)) {}

void Board::verify(uint64_t step) {
  const Signature& mine = signatures_[step % kHeaders];
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (peer == rank_) continue;
    const Header& theirs = header(peer, step);
    wait_until([&] { return theirs.step.load(std::memory_order_acquire) == step; },
               desks_[peer].bell, crowded_, [&] { group_.check(); });
    if (theirs.signature != mine) group_.raise_mismatch(mine, theirs.signature);
  }
  verified_ = step;
}

}  // namespace mixcomm
