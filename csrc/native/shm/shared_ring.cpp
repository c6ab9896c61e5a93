#include "native/shm/shared_ring.h"

#include "core/caches.h"

namespace mixcomm {

using Kind = Envelope::Kind;

void SharedRing::join(Member& member) {
  const std::lock_guard lock(lock_);
  members_[member.channel] = &member;
  was_shared_ |= members_.size() > 1;
}

void SharedRing::leave(Member& member) {
  const std::lock_guard lock(lock_);
  members_.erase(member.channel);
  wake_held_up_readers();
}

bool SharedRing::try_write(const Member& member, const Envelope& envelope,
                           const std::byte* payload) {
  const std::lock_guard lock(lock_);
  if (ring_.try_write({member.channel, envelope}, payload)) return true;
  if (envelope.kind != Kind::Data && was_shared_) theirs_.has_full_ring = true;
  return false;
}

std::optional<Envelope> SharedRing::peek(Member& member) {
  const std::lock_guard lock(lock_);
  if (!member.unexpected.empty()) return member.unexpected.front().envelope;
  for (size_t packets = 0; packets < RingBuffer::kSlots; ++packets) {
    const RingBuffer::Label* next = ring_.peek();
    if (!next) break;
    if (next->channel == member.channel) return next->envelope;
    if (next->envelope.kind == Kind::Data && members_.contains(next->channel)) {
      holds_up_reader_ = true;
      break;
    }
    set_aside(*next);
  }
  return std::nullopt;
}

void SharedRing::read(Member& member, const Envelope& envelope, std::byte* payload) {
  const std::lock_guard lock(lock_);
  if (!member.unexpected.empty()) {
    std::ranges::copy(member.unexpected.front().payload, payload);
    return member.unexpected.pop_front();
  }
  ring_.read(envelope, payload, envelope.kind == Kind::Data && outgrows_cache(envelope.count));
  wake_held_up_readers();
}

void SharedRing::set_all_aside() {
  const std::lock_guard lock(lock_);
  for (size_t packets = 0; packets < RingBuffer::kSlots && ring_.peek(); ++packets) {
    set_aside(*ring_.peek());
  }
  wake_held_up_readers();
}

void SharedRing::set_aside(const RingBuffer::Label& next) {
  const auto owner = members_.find(next.channel);
  Packet packet{next.envelope, std::vector<std::byte>(next.envelope.payload_bytes)};
  ring_.read(packet.envelope, packet.payload.data(), false);
  if (owner != members_.end()) owner->second->unexpected.push_back(std::move(packet));
  notify_peer();
}

void SharedRing::wake_held_up_readers() {
  if (std::exchange(holds_up_reader_, false)) ours_.bell.ring();
}

}  // namespace mixcomm
