#include "native/shm/segment.h"

#include <algorithm>

namespace mixcomm {

// A pair's buffer, and the tensor's bytes on their way in and out, should stay in the L2 cache. Two
// ranks were fastest at 64 KiB; many ranks get smaller ones, which bounds a rank's memory.
size_t ShmSegment::pair_bytes_for(int ranks) {
  constexpr size_t kWidest = 64 << 10, kAllOfOneRank = 1 << 20;
  return std::min(kWidest, round_up(kAllOfOneRank / ranks, kPage));
}

size_t ShmSegment::bytes_for(int ranks) {
  return round_up(ranks * sizeof(RankHeader), kPage) + ranks * kSlots * kSlotBytes +
         pair_bytes_for(ranks) * ranks * ranks;
}

ShmSegment::ShmSegment(std::byte* memory, Group& group, const Layout& layout, bool oversubscribed)
    : group_(group),
      rank_(layout.local_rank(group.rank())),
      size_(layout.neighbours(group.rank()).size()),
      oversubscribed_(oversubscribed),
      pair_bytes_(pair_bytes_for(size_)),
      ranks_(reinterpret_cast<RankHeader*>(memory)),
      slots_(memory + round_up(size_ * sizeof(RankHeader), kPage)),
      pair_buffers_(slots_ + size_ * kSlots * kSlotBytes) {}

bool ShmSegment::peers_are_ready() {
  // About what the hand-off to a worker and back would cost.
  constexpr Seconds kLongestSpin{30e-6};
  const uint64_t next = step_ + 1;
  ranks_[rank_].announced_step.store(next, std::memory_order_relaxed);
  const Deadline deadline(oversubscribed_ ? Seconds() : kLongestSpin);
  for (int peer = 0; peer < size_; ++peer) {
    while (ranks_[peer].announced_step.load(std::memory_order_relaxed) != next &&
           header(peer, next).step.load(std::memory_order_relaxed) != next) {
      if (deadline.passed()) return false;
      relax_cpu();
    }
  }
  return true;
}

void ShmSegment::verify(uint64_t step) {
  const Signature& mine = signatures_[step % kHeaders];
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const StepHeader& theirs = header(peer, step);
    wait_until([&] { return theirs.step.load(std::memory_order_acquire) == step; },
               ranks_[peer].bell, oversubscribed_, [&] { group_.check(); });
    if (theirs.signature != mine) group_.raise_mismatch(mine, theirs.signature);
  }
  verified_ = step;
}

}  // namespace mixcomm
