// The two ways that a MatchingEngine's packets reach a peer. Neither ever blocks.
#pragma once

#include <bit>
#include <optional>
#include <vector>

#include "core/caches.h"
#include "native/shm/ring_buffer.h"
#include "native/tcp/connection.h"

namespace mixcomm {

class PacketChannel {
 public:
  virtual ~PacketChannel() = default;

  // The length of the Data packets for a message of `bytes`.
  virtual size_t data_bytes(size_t bytes) const = 0;
  virtual bool try_write(const Envelope& envelope, const std::byte* payload) = 0;
  // Whether the last packet has left the memory that it was written from.
  virtual bool flush() = 0;
  virtual std::optional<Envelope> peek() = 0;
  // Takes the packet that `peek` shows. For Data alone it may return false, to be called again.
  virtual bool read(const Envelope& envelope, std::byte* payload) = 0;

  // Whether what was written would outlive this process.
  virtual bool is_delivered() const = 0;
  // For a peer that has left: whether all that it wrote has been read, or can be at once.
  virtual bool has_delivered_all() = 0;
  // After packets have moved either way.
  virtual void notify() = 0;
};

class ShmChannel final : public PacketChannel {
 public:
  ShmChannel(RingBuffer ring, Doorbell& bell) : ring_(ring), bell_(bell) {}

  // The reader waits for the first packet, and each costs a little: a round trip was fastest with
  // 8 to 16 KiB at 64 KiB, and with 64 KiB from 1 MiB. The smallest ring holds two of those.
  size_t data_bytes(size_t bytes) const override {
    return std::clamp<size_t>(std::bit_floor(bytes / 16), 16 << 10, 64 << 10);
  }
  bool try_write(const Envelope& envelope, const std::byte* payload) override {
    return ring_.try_write(envelope, payload);
  }
  bool flush() override { return true; }
  std::optional<Envelope> peek() override { return ring_.peek(); }
  bool read(const Envelope& envelope, std::byte* payload) override {
    ring_.read(envelope, payload,
               envelope.kind == Envelope::Kind::Data && outgrows_cache(envelope.count));
    return true;
  }

  bool is_delivered() const override { return true; }
  bool has_delivered_all() override { return true; }
  void notify() override { bell_.ring(); }

 private:
  RingBuffer ring_;
  Doorbell& bell_;
};

// The end that sends first connects, so a short send does not wait for its receiver. The other end
// answers on the same link, where TCP's acknowledgements ride on the data instead of costing a
// packet each. If both ends connect at once, each writes to its own link.
class TcpChannel final : public PacketChannel {
 public:
  TcpChannel(TcpConnector& connector, int peer)
      : connector_(connector),
        peer_(peer),
        ours_(connector, peer, TcpConnector::Purpose::Messages, true),
        theirs_(connector, peer, TcpConnector::Purpose::Messages, false) {}

  // Other packets wait behind one.
  size_t data_bytes(size_t) const override { return 8 << 20; }
  bool try_write(const Envelope& envelope, const std::byte* payload) override {
    if (!out_) out_ = theirs_.was_connected() ? &theirs_ : &ours_;
    if (!out_->push()) return false;
    out_->send(std::bit_cast<Chunk::Label>(envelope), payload, envelope.payload_bytes,
               connector_.streams());
    out_->push();
    return true;
  }
  bool flush() override { return !out_ || out_->push(); }

  std::optional<Envelope> peek() override {
    if (!next_) {
      const Chunk* head = find_link() ? in_->peek() : nullptr;
      if (!head) return std::nullopt;
      next_ = std::bit_cast<Envelope>(head->label);
      if (!next_->is_sound(head->total)) connector_.raise_disconnect(peer_, EPROTO);
      if (next_->kind != Envelope::Kind::Data) {
        held_.resize(head->total);
        in_->receive(held_.data());
      }
    }
    return next_->kind == Envelope::Kind::Data || in_->pull() ? next_ : std::nullopt;
  }
  bool read(const Envelope& envelope, std::byte* payload) override {
    if (envelope.kind == Envelope::Kind::Data) {
      if (!in_->is_receiving()) in_->receive(payload);
      if (!in_->pull()) return false;
    } else {
      copy_bytes(payload, held_.data(), held_.size());
    }
    next_.reset();
    return true;
  }

  bool is_delivered() const override { return !out_ || out_->is_delivered(); }
  bool has_delivered_all() override {
    if (theirs_.was_connected()) return theirs_.has_ended();
    return out_ != &ours_ || ours_.has_ended();
  }
  void notify() override {}

  void watch(Poller& poller, bool reading) {
    if (out_) out_->watch_sending(poller);
    if (reading && in_ != &ours_) theirs_.watch_receiving(poller);
    if (reading && in_ != &theirs_ && out_ == &ours_) ours_.watch_receiving(poller);
  }
  uint64_t moved() const { return ours_.moved() + theirs_.moved(); }

 private:
  // Returns whether the peer's first packet has shown which link it writes to.
  bool find_link() {
    if (!in_ && theirs_.peek()) in_ = &theirs_;
    if (!in_ && out_ == &ours_ && ours_.peek()) in_ = &ours_;
    return in_;
  }

  TcpConnector& connector_;
  const int peer_;
  StripedConnection ours_, theirs_;  // by which end connects
  StripedConnection *out_ = nullptr, *in_ = nullptr;
  std::optional<Envelope> next_;
  std::vector<std::byte> held_;  // an Eager packet's payload
};

}  // namespace mixcomm
