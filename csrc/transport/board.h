#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "control/group.h"
#include "core/signature.h"
#include "core/wait.h"
#include "transport/mapping.h"

namespace mixcomm {

// The shared memory that collectives run on. All ranks go through the same numbered steps. In
// each, a rank fills a slot of its own, publishes it under its call's signature, and may then
// read everyone's.
//
// Publishing a step also says "I have finished reading the one before", so slots are reused
// with no acknowledgement, and a call needs no closing barrier.
class Board {
 public:
  static constexpr size_t kSlotBytes = 256 << 10;

  static size_t bytes_for(int ranks);
  Board(std::byte* memory, Group& group, bool crowded);

  // Returns this rank's slot for the next step, once it is free. All ranks give the same `bytes`.
  std::byte* claim(size_t bytes) {
    if (step_ + 2 > kSlots) await(step_ + 2 - kSlots);
    return place(rank_, step_ + 1, bytes);
  }

  void publish(const Signature& signature) {
    signatures_[++step_ % kHeaders] = signature;
    Header& mine = header(rank_, step_);
    mine.signature = signature;
    mine.step.store(step_, std::memory_order_release);
    desks_[rank_].bell.ring();
  }

  // The step that this rank published last.
  uint64_t step() const { return step_; }
  bool all_verified() const { return verified_ == step_; }

  // Waits until every rank has published `step`, under the same signature as ours.
  void await(uint64_t step) {
    while (verified_ < step) verify(verified_ + 1);
  }

  // What `rank` put in the latest step. It stays there until this rank publishes again.
  std::byte* slot(int rank, size_t bytes) const { return place(rank, step_, bytes); }

 private:
  // A rank that only sends runs up to kSlots - 1 steps ahead.
  static constexpr uint64_t kSlots = 4;
  // Its peers may be as far ahead of the last header that it has verified.
  static constexpr uint64_t kHeaders = 2 * kSlots;
  // The smallest messages share a cache line with their flag, which saves a second miss.
  static constexpr size_t kInlineBytes = kCacheLine - sizeof(uint64_t) - sizeof(Signature);

  struct alignas(kApart) Header {
    std::atomic<uint64_t> step;
    Signature signature;
    std::byte payload[kInlineBytes];
  };
  struct Desk {
    Header headers[kHeaders];
    alignas(kApart) Doorbell bell;
  };

  Header& header(int rank, uint64_t step) const { return desks_[rank].headers[step % kHeaders]; }
  std::byte* place(int rank, uint64_t step, size_t bytes) const {
    if (bytes <= kInlineBytes) return header(rank, step).payload;
    return slots_ + (rank * kSlots + step % kSlots) * kSlotBytes;
  }
  void verify(uint64_t step);

  Group& group_;
  const int rank_;
  const bool crowded_;
  Desk* const desks_;
  std::byte* const slots_;
  uint64_t step_ = 0;
  uint64_t verified_ = 0;
  std::array<Signature, kHeaders> signatures_;
};

}  // namespace mixcomm
