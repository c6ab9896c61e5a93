#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <optional>

#include "core/dtype.h"
#include "kernels/copies.h"
#include "native/shm/mapping.h"

namespace mixcomm {

// What precedes each packet between two ranks.
struct Envelope {
  enum class Kind : uint32_t {
    Eager,  // a short message, with its data
    Rts,    // ready to send: announces a message that stays with its sender, but for the payload
    Cts,    // clear to send: a receive has matched message `id`
    Data,   // the next bytes of the oldest cleared message, which has `count` bytes
    // Within a host alone:
    Offer,  // an Rts for a shared tensor, with its offset in the sender's heap
    Taken,  // the receiver has copied offered message `id`
  };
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

// One rank's end of the rings that carry packets between it and a peer. It never blocks.
//
// A packet's label takes a *slot*: one cache line, which also says that the packet is there and
// holds the shortest payloads. Longer ones follow each other in one of the pair's two *buffers*. A
// rank that answers swaps the buffers if both are empty, so that it writes to the cache lines that
// it has just read. A round trip of 4 to 64 KiB measured 1.1 to 1.3 times as fast that way.
class RingBuffer {
 public:
  static constexpr uint64_t kSlots = 2048;
  struct Label {
    uint64_t channel;  // whose packet it is
    Envelope envelope;
  };

  static size_t bytes_for(size_t capacity) {
    return round_up(sizeof(Header), kPage) + 2 * capacity;
  }

  // `capacity`, of each buffer, is a power of two. The two ways are 0 and 1. A rank that is its own
  // peer `writes` and `reads` the same one.
  RingBuffer(std::byte* memory, size_t capacity, int writes, int reads)
      : header_(*reinterpret_cast<Header*>(memory)),
        buffers_(memory + round_up(sizeof(Header), kPage)),
        capacity_(capacity),
        writes_(writes),
        reads_(reads) {}

  bool try_write(const Label& label, const std::byte* payload);
  const Label* peek() const {
    const Slot& slot = header_.ways[reads_].slots[read_.packets % kSlots];
    return slot.number.load(std::memory_order_acquire) == read_.packets + 1 ? &slot.label : nullptr;
  }
  // Takes the packet that `peek` showed.
  void read(const Envelope& envelope, std::byte* payload, bool past_cache);

 private:
  static constexpr size_t kInlineBytes = kCacheLine - sizeof(uint64_t) - sizeof(Label);

  // How far one way has got. The bytes are those in the buffers.
  struct Position {
    uint64_t packets = 0, bytes = 0;
  };
  struct Place {
    uint32_t buffer, offset;
  };
  struct alignas(kCacheLine) Slot {
    std::atomic<uint64_t> number;  // of the packet, from 1
    Label label;
    union {
      std::byte payload[kInlineBytes];
      Place place;
    };
  };
  struct Way {
    alignas(kApart) std::atomic<uint64_t> packets_read;
    std::atomic<uint64_t> bytes_read;
    alignas(kApart) Slot slots[kSlots];
  };
  // The bytes that each end has claimed, which wrap around. They are whole lines, which leaves the
  // lowest bit of the first to say that the buffers are swapped.
  // With less alignment, clang would call libatomic for them.
  struct alignas(uint64_t) Claims : std::array<uint32_t, 2> {};
  struct Header {
    Way ways[2];
    alignas(kApart) std::atomic<Claims> claims;
  };

  static size_t buffered_bytes(const Envelope& envelope) {
    return envelope.payload_bytes > kInlineBytes ? round_up(envelope.payload_bytes, kCacheLine) : 0;
  }
  bool has_room(size_t bytes) const;
  void look_at_reader();
  Place claim(size_t bytes);
  template <class Copy>
  void for_payload(Place place, size_t bytes, Copy copy) const;

  Header& header_;
  std::byte* const buffers_;
  const size_t capacity_;
  const int writes_, reads_;
  OneWayWriter writer_;
  Position written_, read_;
  Position peer_has_read_;  // as last seen
  uint32_t next_offset_ = 0;
  size_t unanswered_bytes_ = 0;  // read since the last write
  size_t owned_bytes_ = 0;       // of those, the ones still ahead of the writes
};

}  // namespace mixcomm
