#include "native/shm/segment.h"

#include "core/caches.h"

namespace mixcomm {
namespace {

// Buffers that are wider than the usual piece share a budget for the host, and so only a few ranks
// get them. The pairs' also shrink below it, which bounds a rank's memory.
size_t share_of(size_t budget, size_t sharers) { return round_up(budget / sharers, kPage); }
size_t slot_bytes_for(size_t ranks) {
  if (ranks == 1) return ShmSegment::kUsualPiece;
  return std::max(ShmSegment::kUsualPiece, share_of(4 << 20, ranks * ranks));
}
size_t pair_bytes_for(size_t ranks) {
  return std::max(std::min(ShmSegment::kUsualPiece, share_of(1 << 20, ranks)),
                  share_of(2 << 20, ranks * ranks));
}

// The cores of one host may differ, so the value of the first to come counts.
size_t agree_on(std::atomic<size_t>& agreed, size_t mine) {
  size_t first = 0;
  return agreed.compare_exchange_strong(first, mine) ? mine : first;
}

}  // namespace

size_t ShmSegment::bytes_for(int ranks) {
  return round_up(ranks * sizeof(RankHeader), kPage) + ranks * kSlots * slot_bytes_for(ranks) +
         pair_bytes_for(ranks) * ranks * ranks;
}

ShmSegment::ShmSegment(std::byte* memory, Group& group, const Layout& layout, bool oversubscribed)
    : group_(group),
      rank_(layout.local_rank(group.rank())),
      size_(layout.neighbours(group.rank()).size()),
      oversubscribed_(oversubscribed),
      slot_bytes_(slot_bytes_for(size_)),
      pair_bytes_(pair_bytes_for(size_)),
      ranks_(reinterpret_cast<RankHeader*>(memory)),
      l2_bytes_(agree_on(ranks_[0].l2_bytes, l2_cache_bytes())),
      slots_(memory + round_up(size_ * sizeof(RankHeader), kPage)),
      pair_buffers_(slots_ + size_ * kSlots * slot_bytes_) {
  for (int rank = 0; rank < size_; ++rank) group_.failure().add_bell(ranks_[rank].bell);
}

ShmSegment::~ShmSegment() {
  for (int rank = 0; rank < size_; ++rank) group_.failure().remove_bell(ranks_[rank].bell);
}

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
    const auto has_published = [&] { return theirs.step.load(std::memory_order_acquire) == step; };
    const auto is_over = [&] { return has_published() || group_.failed(); };
    wait_until(is_over, ranks_[peer].bell, oversubscribed_, [] {});
    if (!has_published()) group_.raise();
    if (theirs.signature != mine) group_.raise_mismatch(mine, theirs.signature);
  }
  verified_ = step;
}

}  // namespace mixcomm
