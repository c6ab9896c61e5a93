#include "native/shm/ring_buffer.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/caches.h"

namespace mixcomm {
namespace {

constexpr uint32_t kSwapped = 1;

}  // namespace

// A payload may wrap around the end of its buffer.
template <class Copy>
void RingBuffer::for_payload(Place place, size_t bytes, Copy copy) const {
  if (place.buffer > 1 || place.offset >= capacity_ || bytes > capacity_) {
    throw std::runtime_error("shared memory is corrupt");
  }
  std::byte* const buffer = buffers_ + place.buffer * capacity_;
  const size_t first = std::min(bytes, capacity_ - place.offset);
  copy(buffer + place.offset, 0, first);
  if (first < bytes) copy(buffer, first, bytes - first);
}

bool RingBuffer::try_write(const Label& label, const std::byte* payload) {
  const Envelope& envelope = label.envelope;
  const size_t bytes = buffered_bytes(envelope);
  if (!has_room(bytes)) look_at_reader();
  if (!has_room(bytes)) return false;
  Slot& slot = header_.ways[writes_].slots[written_.packets % kSlots];
  if (bytes > 0) {
    const Place place = claim(bytes);
    for_payload(place, envelope.payload_bytes, [&](std::byte* to, size_t at, size_t length) {
      owned_bytes_ > 0 ? copy_bytes(to, payload + at, length)
                       : writer_.write(to, payload + at, length);
    });
    owned_bytes_ -= std::min(owned_bytes_, bytes);
    slot.place = place;
  } else {
    std::copy_n(payload, envelope.payload_bytes, slot.payload);
  }
  slot.label = label;
  slot.number.store(++written_.packets, std::memory_order_release);
  return true;
}

void RingBuffer::read(const Envelope& envelope, std::byte* payload, bool past_cache) {
  Way& way = header_.ways[reads_];
  const Slot& slot = way.slots[read_.packets % kSlots];
  if (const size_t bytes = buffered_bytes(envelope)) {
    for_payload(slot.place, envelope.payload_bytes,
                [&](const std::byte* from, size_t at, size_t length) {
                  copy_bytes(payload + at, from, length, past_cache);
                });
    way.bytes_read.store(read_.bytes += bytes, std::memory_order_release);
    unanswered_bytes_ += bytes;
  } else {
    std::copy_n(slot.payload, envelope.payload_bytes, payload);
  }
  way.packets_read.store(++read_.packets, std::memory_order_release);
}

bool RingBuffer::has_room(size_t bytes) const {
  return written_.packets - peer_has_read_.packets < kSlots &&
         written_.bytes + bytes - peer_has_read_.bytes <= capacity_;
}

void RingBuffer::look_at_reader() {
  const Way& way = header_.ways[writes_];
  peer_has_read_ = {way.packets_read.load(std::memory_order_acquire),
                    way.bytes_read.load(std::memory_order_acquire)};
}

RingBuffer::Place RingBuffer::claim(size_t bytes) {
  // A longer message has not stayed in this core's cache.
  const size_t unanswered = std::exchange(unanswered_bytes_, 0);
  const bool is_answering =
      unanswered > 0 && unanswered <= l2_cache_bytes() / 2 && reads_ != writes_;
  if (is_answering) look_at_reader();
  const bool may_swap = is_answering && peer_has_read_.bytes == written_.bytes;
  Claims before = header_.claims.load(std::memory_order_relaxed), after;
  bool swaps;
  do {
    swaps = may_swap && (before[reads_] & ~kSwapped) == static_cast<uint32_t>(read_.bytes);
    after = before;
    after[writes_] += bytes;
    after[0] ^= swaps ? kSwapped : 0;
  } while (!header_.claims.compare_exchange_weak(before, after));
  const Place place{(after[0] & kSwapped) ^ writes_, swaps ? 0 : next_offset_};
  next_offset_ = (place.offset + bytes) & (capacity_ - 1);
  written_.bytes += bytes;
  if (swaps) owned_bytes_ = unanswered;
  return place;
}

}  // namespace mixcomm
