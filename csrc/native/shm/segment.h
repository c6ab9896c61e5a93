#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include "control/group.h"
#include "core/layout.h"
#include "core/signature.h"
#include "core/wait.h"
#include "kernels/kernels.h"
#include "native/shm/mapping.h"

namespace mixcomm {

// The shared memory that collectives run on. All of a host's ranks go through the same numbered
// steps. In each, a rank writes, publishes the step under its call's signature, and may then read
// what the others wrote.
//
// Publishing a step also says "I have finished reading the one before", so memory is reused with
// no acknowledgement, and a call needs no closing barrier.
class ShmSegment {
 public:
  enum class Path {
    // A rank writes once, into a slot that all may read. It need not await the step.
    Slot,
    // It writes to each peer apart, and must await the step. A pair's two buffers change direction
    // every time, so that a rank writes into the cache lines that it has just read, and so owns.
    // That is twice as fast as a slot between cores with one L3 cache, and three times without.
    Pairwise,
  };

  // Two ranks were fastest with this up to 1 MiB. Wider pieces pay once they leave the reader
  // enough steps to overlap with the writer: at 16 MiB a broadcast measured 1.35 times as fast with
  // pieces as large as the L2 cache, and an all_to_all 1.2 times with half of it.
  static constexpr size_t kUsualPiece = 64 << 10, kFewestPieces = 8;

  static size_t bytes_for(int ranks);
  ShmSegment(std::byte* memory, Group& group, const Layout& layout, bool oversubscribed);
  ShmSegment(const ShmSegment&) = delete;
  ~ShmSegment();

  // How much one step should carry from one rank to another, out of `bytes`. All ranks agree.
  size_t piece_bytes(Path path, size_t bytes) const {
    const size_t widest = path == Path::Slot ? std::min(slot_bytes_, l2_bytes_)
                                             : std::min(pair_bytes_, l2_bytes_ / 2);
    return std::min(widest, std::max(kUsualPiece, std::bit_floor(bytes / kFewestPieces)));
  }

  // Begins a step, once its memory is free. All ranks give the same arguments.
  void open(Path path, size_t bytes) {
    if (step_ + 2 > kSlots) await(step_ + 2 - kSlots);
    ++step_;
    path_ = path;
    bytes_ = bytes;
    in_header_ = bytes * (path == Path::Slot ? 1 : size_ - 1) <= kInlineBytes;
    if (path == Path::Pairwise && !in_header_) flipped_ = !flipped_;
  }

  // Where this step's data goes. What was read stays put until this rank writes or publishes.
  std::byte* to(int peer) const { return place(rank_, peer); }
  const std::byte* from(int peer) const { return place(peer, rank_); }

  void publish(const Signature& signature) {
    signatures_[step_ % kHeaders] = signature;
    StepHeader& mine = header(rank_, step_);
    mine.signature = signature;
    mine.step.store(step_, std::memory_order_release);
    ranks_[rank_].bell.ring();
  }

  // Waits until every rank has published `step`, under the same signature as ours.
  void await(uint64_t step) {
    while (verified_ < step) verify(verified_ + 1);
  }

  // Announces that this rank is about to take the next step. Returns whether, within a moment, all
  // others have announced or published it too.
  bool peers_are_ready();

  uint64_t step() const { return step_; }
  bool all_verified() const { return verified_ == step_; }

 private:
  // A rank that only sends runs up to kSlots - 1 steps ahead.
  static constexpr uint64_t kSlots = 4;
  // Its peers may be as far ahead of the last header that it has verified.
  static constexpr uint64_t kHeaders = 2 * kSlots;
  // The smallest messages share a cache line with their flag, which saves a second miss.
  static constexpr size_t kInlineBytes = kCacheLine - sizeof(uint64_t) - sizeof(Signature);

  struct alignas(kApart) StepHeader {
    std::atomic<uint64_t> step;
    Signature signature;
    std::byte payload[kInlineBytes];
  };
  struct RankHeader {
    StepHeader headers[kHeaders];
    alignas(kApart) Doorbell bell;
    alignas(kApart) std::atomic<uint64_t> announced_step;
    std::atomic<size_t> l2_bytes;  // in the first rank's, for all
  };

  StepHeader& header(int rank, uint64_t step) const {
    return ranks_[rank].headers[step % kHeaders];
  }
  void verify(uint64_t step);

  std::byte* place(int writer, int reader) const {
    if (in_header_) {
      const int index = path_ == Path::Slot ? 0 : reader - (reader > writer);
      return header(writer, step_).payload + index * bytes_;
    }
    if (path_ == Path::Slot) return slots_ + (writer * kSlots + step_ % kSlots) * slot_bytes_;
    return pair_buffers_ +
           (flipped_ ? reader * size_ + writer : writer * size_ + reader) * pair_bytes_;
  }

  Group& group_;
  const int rank_;
  const int size_;
  const bool oversubscribed_;
  const size_t slot_bytes_, pair_bytes_;
  RankHeader* const ranks_;
  const size_t l2_bytes_;
  std::byte* const slots_;
  std::byte* const pair_buffers_;

  uint64_t step_ = 0;
  Path path_ = Path::Slot;
  size_t bytes_ = 0;
  bool in_header_ = true;
  bool flipped_ = false;
  uint64_t verified_ = 0;
  std::array<Signature, kHeaders> signatures_;
};

}  // namespace mixcomm
