#pragma once

#include <vector>

#include "control/group.h"
#include "kernels/copies.h"
#include "native/shm/direct.h"
#include "native/shm/segment.h"
#include "native/stage.h"

namespace mixcomm {

// The collectives among the ranks of one host, which go by their local ranks here.
//
// A *part* is one rank's share of a tensor. Parts stream through the segment a *piece* at a time,
// so that what one rank writes is still in the cache when another reads it.
class ShmCollectives {
 public:
  ShmCollectives(std::byte* memory, HostHeaps& heaps, Group& group, const Layout& layout,
                 bool oversubscribed);

  // `signature` is that of the call which `stage` is, or is a part of.
  void run(const Stage& stage, const Signature& signature);
  bool peers_are_ready() { return shm_.peers_are_ready(); }
  // A rank that only sent has not yet seen that the others made the same call.
  bool last_call_confirmed() const { return shm_.all_verified(); }
  void confirm_last_call() { shm_.await(shm_.step()); }

 private:
  struct Piece;
  using Path = ShmSegment::Path;

  template <class Fill, class Drain>
  void stream(size_t longest, Path path, Fill fill, Drain drain);
  void publish();
  void publish_and_await();

  size_t longest_part() const;
  void run_staged(size_t longest);
  void broadcast();
  void gather();
  void scatter();
  void all_to_all(size_t longest);
  std::optional<size_t> agree_on_counts();
  void reduce_scatter();
  void reduce_whole();
  void reduce_by_parts();

  Path path_to_all() const;
  void share(const std::byte* from, size_t bytes);
  void deal(const Parts& parts, Piece piece);
  void copy_in(std::byte* to, const std::byte* from, size_t bytes);
  void copy_out(std::byte* to, const std::byte* from, size_t bytes);
  bool is_output_cold() const;
  void collect_sources(const std::byte* mine);
  void reduce(size_t bytes, std::byte* to, std::byte* also_to = nullptr);

  size_t whole_bytes() const { return stage_->bytes; }
  int root() const { return stage_->root; }
  bool has_root() const { return root() != Signature::kNoRoot; }

  Group& group_;
  ShmSegment shm_;
  const int rank_;
  const int size_;
  const HostHeaps& heaps_;
  DirectCollectives direct_;
  std::vector<int> world_ranks_;
  std::vector<int> peers_;  // starting after this rank, so that readers spread over the writers
  std::vector<const std::byte*> sources_;
  std::vector<uint64_t> my_counts_;      // those sent, then those received
  std::vector<const uint64_t*> counts_;  // the same of each rank
  CopyBatch copies_;                     // empty whenever a step is published, and between calls
  OneWayWriter one_way_;

  // The call in progress.
  const Stage* stage_ = nullptr;
  const Signature* signature_ = nullptr;
  std::byte* out_ = nullptr;
  const std::byte* in_ = nullptr;
  bool past_cache_ = false;
};

}  // namespace mixcomm
