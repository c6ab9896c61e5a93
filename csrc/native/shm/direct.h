#pragma once

#include <vector>

#include "native/shm/host_heaps.h"
#include "native/shm/segment.h"
#include "native/stage.h"

namespace mixcomm {

// The collectives of one host on shared tensors, which the ranks read and write where they lie.
// The segment only carries two steps: the offers, and the word that a rank is done with them.
class DirectCollectives {
 public:
  DirectCollectives(Group& group, ShmSegment& shm, HostHeaps& heaps, int rank, int size)
      : group_(group), shm_(shm), heaps_(heaps), rank_(rank), size_(size), inputs_(size) {}

  // Returns false, on all ranks, unless the input of each one is a shared tensor.
  bool try_run(const Stage& stage, const Signature& signature, bool past_cache);

 private:
  bool exchange_offers(const Stage& stage, const Signature& signature,
                       std::optional<uint64_t> offset);
  void run(const Stage& stage, bool past_cache);
  void reduce_my_part(const Stage& stage);
  void finish(const Signature& signature);

  Group& group_;
  ShmSegment& shm_;
  HostHeaps& heaps_;
  const int rank_, size_;
  std::vector<const std::byte*> inputs_;  // what each rank has for this one
};

}  // namespace mixcomm
