// The two ways that a MatchingEngine's packets reach a peer. Neither ever blocks.
#pragma once

#include <bit>
#include <optional>
#include <string>
#include <vector>

#include "native/tcp/striped_channel.h"
#include "native/transport.h"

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
  // For good: the memory of the packets under way is not touched again.
  virtual void cancel() = 0;

  // For a peer that has left: whether all that it wrote has been read, or can be at once.
  virtual bool has_delivered_all() = 0;
  // After packets have moved either way.
  virtual void notify() = 0;
};

class ShmChannel final : public PacketChannel {
 public:
  ShmChannel(SharedRing& ring, uint64_t id) : ring_(ring), member_{id} { ring_.join(member_); }
  ~ShmChannel() override { cancel(); }

  // The reader waits for the first packet, and each costs a little: a round trip was fastest with
  // 8 to 16 KiB at 64 KiB, and with 64 KiB from 1 MiB. The smallest ring holds two of those.
  size_t data_bytes(size_t bytes) const override {
    return std::clamp<size_t>(std::bit_floor(bytes / 16), 16 << 10, 64 << 10);
  }
  bool try_write(const Envelope& envelope, const std::byte* payload) override {
    return ring_.try_write(member_, envelope, payload);
  }
  bool flush() override { return true; }
  std::optional<Envelope> peek() override { return ring_.peek(member_); }
  bool read(const Envelope& envelope, std::byte* payload) override {
    return ring_.read(member_, envelope, payload), true;
  }
  void cancel() override { ring_.leave(member_); }

  bool has_delivered_all() override { return ring_.set_all_aside(), true; }
  void notify() override { ring_.notify_peer(); }

 private:
  SharedRing& ring_;
  SharedRing::Member member_;
};

// The end that sends first connects, so a short send does not wait for its receiver. The other end
// answers on the same connection, where TCP's acknowledgements ride on the data instead of costing
// a packet each. If both ends connect at once, each writes to its own.
class TcpChannel final : public PacketChannel {
 public:
  TcpChannel(TcpEndpoint& endpoint, int peer, Transport::Connections& connections)
      : endpoint_(endpoint),
        peer_(peer),
        ours_(endpoint, peer, connections.ours),
        theirs_(endpoint, peer, connections.theirs) {}

  // Other packets wait behind one.
  size_t data_bytes(size_t) const override { return 8 << 20; }
  bool try_write(const Envelope& envelope, const std::byte* payload) override;
  bool flush() override { return !out_ || out_->push(); }
  std::optional<Envelope> peek() override;
  bool read(const Envelope& envelope, std::byte* payload) override;
  void cancel() override { ours_.cancel(), theirs_.cancel(); }

  // The connection outlives the channel, so the control mesh tells the peer where this one ends.
  void announce_end();
  bool has_delivered_all() override;
  void notify() override {}

  void watch(Poller& poller, bool reading);
  uint64_t moved() const { return ours_.moved() + theirs_.moved(); }

 private:
  struct End {
    uint32_t packets;
    uint32_t sender_connected;
  };

  std::optional<Chunk> peek_head();
  std::string key_of_end(int sender) const;

  TcpEndpoint& endpoint_;
  const int peer_;
  StripedChannel ours_, theirs_;  // by which end connects
  StripedChannel *out_ = nullptr, *in_ = nullptr;
  std::optional<Chunk> head_;    // of the next packet
  std::vector<std::byte> held_;  // an Eager packet's payload
};

}  // namespace mixcomm
