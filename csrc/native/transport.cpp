#include "native/transport.h"

#include <bit>

#include "core/progress.h"

namespace mixcomm {
namespace {

using Purpose = TcpConnector::Purpose;

constexpr Seconds kTendEvery{0.1};
// How long a closing rank stays for its last packets to reach other hosts.
constexpr Seconds kDeliveryTime{1};

// A long message moves 1.3 times as fast through 2 MiB as through 512 KiB: the writer then finds
// lines that have left the reader's L2 cache. Many ranks get less, which bounds a rank's memory.
size_t ring_capacity(size_t ranks) {
  return std::bit_floor(std::max<size_t>((4 << 20) / ranks, 128 << 10));
}

// Each rank's Attention comes first, then a ring for each pair of ranks `low <= high`.
size_t ring_offset(size_t ranks, size_t low, size_t high) {
  return round_up(ranks * sizeof(Attention), kPage) +
         (high * (high + 1) / 2 + low) * RingBuffer::bytes_for(ring_capacity(ranks));
}

}  // namespace

Transport::Connections::Connections(TcpConnector& connector, int peer,
                                    bool connects_for_collectives)
    : collectives(connector, peer, Purpose::Collectives, connects_for_collectives),
      ours(connector, peer, Purpose::Messages, true),
      theirs(connector, peer, Purpose::Messages, false) {}

size_t Transport::bytes_for(int local_ranks) { return ring_offset(local_ranks, 0, local_ranks); }

Transport::Transport(uint64_t id, const std::vector<int>& world_ranks, int rank,
                     const Layout& layout, std::shared_ptr<Mapping> memory,
                     std::unique_ptr<TcpConnector> connector)
    : id_(id),
      memory_(std::move(memory)),
      attention_(reinterpret_cast<Attention*>(memory_->data())[layout.local_rank(rank)]),
      connector_(std::move(connector)) {
  const size_t ranks = layout.neighbours(rank).size(), me = layout.local_rank(rank);
  for (int peer = 0; peer < layout.ranks(); ++peer) {
    if (layout.host_of(peer) != layout.host_of(rank)) {
      connections_.try_emplace(world_ranks[peer], *connector_, peer, rank > peer);
      continue;
    }
    const size_t other = layout.local_rank(peer);
    const size_t offset = ring_offset(ranks, std::min(me, other), std::max(me, other));
    const RingBuffer ring(memory_->data() + offset, ring_capacity(ranks), me > other, other > me);
    rings_.try_emplace(world_ranks[peer], ring, attention_,
                       reinterpret_cast<Attention*>(memory_->data())[other]);
  }
}

void Transport::start_tending() {
  ProgressThread::without_gil().add([weak = weak_from_this()] {
    const auto self = weak.lock();
    return self ? self->tend() : std::nullopt;
  });
}

Transport::Use Transport::use() {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return nullptr;
  ++users_;
  return Use(this);
}

void Transport::release() {
  {
    const std::lock_guard lock(mutex_);
    if (--users_ > 0) return;
    is_closed_ = true;
  }
  const Deadline deadline(kDeliveryTime);
  for (auto& [peer, each] : connections_) {
    for (TcpConnection* connection : each.all()) connection->close(deadline);
  }
  if (connector_) connector_->close();
  connections_.clear();
  rings_.clear();
  memory_->release();
}

std::optional<Seconds> Transport::tend() {
  const std::lock_guard lock(mutex_);
  if (is_closed_) return std::nullopt;
  bool moved = false;
  try {
    if (attention_.has_full_ring.exchange(false)) {
      for (auto& [peer, ring] : rings_) ring.set_all_aside();
    }
    if (connector_) connector_->accept_callers();
    for (auto& [peer, each] : connections_) {
      for (TcpConnection* connection : each.all()) moved |= connection->tend();
    }
  } catch (const std::exception&) {
    // Out of descriptors or memory. A call that needs them will meet the same, and say so.
  }
  return moved ? Seconds() : kTendEvery;
}

}  // namespace mixcomm
