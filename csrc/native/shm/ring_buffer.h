#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "core/dtype.h"
#include "kernels/copies.h"
#include "native/shm/mapping.h"

namespace mixcomm {

// What precedes each packet between two ranks.
struct Envelope {
  enum class Kind : uint32_t {
    Eager,  // a short message, with its data
    Rts,    // ready to send: announces a message that stays with its sender
    Cts,    // clear to send: a receive has matched message `id`
    Data,   // the next bytes of the oldest cleared message
    // Within a host alone:
    Offer,  // an Rts for a shared tensor, with its offset in the sender's heap
    Taken,  // the receiver has copied offered message `id`
  };
  // Four packets of this size fit a RingBuffer, so that writer and reader work at the same time.
  static constexpr size_t kEagerLimit = (32 << 10) - kCacheLine;

  Kind kind;
  uint32_t payload_bytes = 0;
  uint32_t id = 0;
  int32_t tag = 0;
  DType dtype = {};
  uint64_t count = 0;

  // Whether it can head a packet of `bytes` from another host.
  bool is_sound(uint64_t bytes) const {
    if (kind > Kind::Data || payload_bytes != bytes) return false;
    if (kind == Kind::Eager) return bytes <= kEagerLimit && bytes == count * dtype.size();
    return kind == Kind::Data || bytes == 0;
  }
};

// One end of a one-way ring of packets in shared memory. Neither end ever blocks.
class RingBuffer {
 public:
  static constexpr size_t kBytes = 128 << 10;
  static constexpr size_t kMaxPayload = Envelope::kEagerLimit;

  struct Cursors {
    alignas(kApart) std::atomic<uint64_t> written;
    alignas(kApart) std::atomic<uint64_t> read;
  };

  RingBuffer(Cursors& cursors, std::byte* ring) : cursors_(&cursors), ring_(ring) {}

  bool try_write(const Envelope& envelope, const std::byte* payload) {
    const uint64_t end = position_ + packet_bytes(envelope);
    if (end - other_end_ > kBytes) other_end_ = cursors_->read.load(std::memory_order_acquire);
    if (end - other_end_ > kBytes) return false;
    std::memcpy(ring_ + position_ % kBytes, &envelope, sizeof envelope);
    for_payload(envelope, [&](std::byte* ring, size_t at, size_t bytes) {
      writer_.write(ring, payload + at, bytes);
    });
    cursors_->written.store(position_ = end, std::memory_order_release);
    return true;
  }

  std::optional<Envelope> peek() {
    if (position_ == other_end_) other_end_ = cursors_->written.load(std::memory_order_acquire);
    if (position_ == other_end_) return std::nullopt;
    Envelope envelope;
    std::memcpy(&envelope, ring_ + position_ % kBytes, sizeof envelope);
    if (envelope.payload_bytes > kMaxPayload) throw std::runtime_error("shared memory is corrupt");
    return envelope;
  }

  // Takes the packet that `peek` showed.
  void read(const Envelope& envelope, std::byte* payload) {
    for_payload(envelope, [&](const std::byte* ring, size_t at, size_t bytes) {
      copy_bytes(payload + at, ring, bytes);
    });
    position_ += packet_bytes(envelope);
    cursors_->read.store(position_, std::memory_order_release);
  }

 private:
  static size_t packet_bytes(const Envelope& envelope) {
    return round_up(sizeof envelope + envelope.payload_bytes, kCacheLine);
  }

  // A payload may wrap around the end of the ring; an envelope, being aligned, never does.
  template <class Copy>
  void for_payload(const Envelope& envelope, Copy copy) const {
    const size_t start = (position_ + sizeof envelope) % kBytes;
    const size_t first = std::min<size_t>(envelope.payload_bytes, kBytes - start);
    copy(ring_ + start, 0, first);
    if (first < envelope.payload_bytes) copy(ring_, first, envelope.payload_bytes - first);
  }

  Cursors* cursors_;
  std::byte* ring_;
  OneWayWriter writer_;
  uint64_t position_ = 0;
  uint64_t other_end_ = 0;  // as last seen
};

}  // namespace mixcomm
