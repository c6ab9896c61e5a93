#pragma once

#include <list>
#include <vector>

#include "native/shm/heap.h"
#include "native/shm/mapping.h"

namespace mixcomm {

// The heaps of one host's ranks, as one of them sees them. Ranks go by their local ranks here.
//
// A rank *offers* a tensor to a call by telling its peers where in its heap it lies, and the
// offer ends when they say that they are done. If the call fails first, the program gets the
// tensor back while a peer may still be at it, so the rank *revokes* its offers.
class HostHeaps {
 public:
  static size_t bytes_for(int ranks) { return round_up(ranks * sizeof(Status), kPage); }
  HostHeaps(std::byte* memory, int rank, int ranks)
      : statuses_(reinterpret_cast<Status*>(memory)), rank_(rank), bases_(ranks) {}

  // These are for the turn of an `empty`, which all ranks take at the same place in the order.
  // `files` has each rank's heap.
  void open(std::vector<Descriptor> files);
  // Once all ranks have opened.
  std::shared_ptr<std::byte> allocate(size_t bytes);
  // Once all ranks have allocated.
  void map_peers();
  // Once no call is left.
  void close();

  // Whether some rank may have a shared tensor. All ranks get the same answer in a collective.
  bool is_in_use() const { return used_heap_.load(std::memory_order_relaxed); }
  std::optional<uint64_t> offset_of(const std::byte* data) const {
    const Heap* heap = used_heap_.load(std::memory_order_acquire);
    return heap ? heap->offset_of(data) : std::nullopt;
  }
  std::byte* address(int peer, uint64_t offset) const {
    return bases_[peer].load(std::memory_order_acquire) + offset;
  }

  // For good, since the group has failed.
  void revoke() { statuses_[rank_].revoked.exchange(true); }
  // The same, and no peer can write to these bytes any more, even if it is stopped halfway.
  void revoke_writing(std::byte* data, size_t bytes) {
    revoke();
    heap_->detach(data, bytes);
  }
  // For a rank that has just read what `peer` offered: whether that may have changed meanwhile.
  bool has_revoked(int peer) const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return statuses_[peer].revoked.load(std::memory_order_relaxed);
  }

 private:
  struct Status {
    std::atomic<bool> revoked;
    std::atomic<uint64_t> newest_end;  // where in the heap its last allocation ends
  };
  struct Peer {
    Descriptor file;
    // The newest is the longest. A transfer on another thread may still be using an older one.
    std::list<Mapping> mappings = {};
  };

  Status* const statuses_;
  const int rank_;
  std::shared_ptr<Heap> heap_;
  std::vector<Peer> peers_;
  // For the threads of sends and receives.
  std::atomic<const Heap*> used_heap_ = nullptr;
  std::vector<std::atomic<std::byte*>> bases_;
};

}  // namespace mixcomm
