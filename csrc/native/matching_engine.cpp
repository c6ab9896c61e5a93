#include "native/matching_engine.h"

#include <algorithm>

#include "core/caches.h"

namespace mixcomm {
namespace {

using Kind = Envelope::Kind;

// These bound one pass over a channel, so that a busy peer does not starve the others.
constexpr int kPacketsPerPass = 8;
constexpr size_t kOfferedBytesPerPass = 1 << 20;
// Copying this much takes about as long as the trip of a Cts and of the next packet.
constexpr size_t kAnnouncedBytes = 16 << 10;

Transfer& pop(std::deque<Transfer*>& queue) {
  Transfer& first = *queue.front();
  queue.pop_front();
  return first;
}

std::byte* bytes_of_offer(Transfer& transfer) {
  return reinterpret_cast<std::byte*>(&transfer.offer);
}

}  // namespace

MatchingEngine::MatchingEngine(Transport& transport, HostHeaps& heaps, Group& group,
                               const Layout& layout, TcpEndpoint* endpoint, OnEnd on_end)
    : heaps_(heaps),
      group_(group),
      on_end_(std::move(on_end)),
      bell_(transport.bell()),
      routes_(group.size()),
      posted_(group.size()) {
  for (int peer = 0; peer < group.size(); ++peer) {
    Route& route = routes_[peer];
    const int name = group.world_ranks()[peer];
    if (layout.host_of(peer) == layout.host_of(group.rank())) {
      route.local_rank = layout.local_rank(peer);
      route.channel = std::make_unique<ShmChannel>(transport.ring(name), group.channel().id());
    } else {
      route.sockets = new TcpChannel(*endpoint, peer, transport.connections(name));
      route.channel.reset(route.sockets);
    }
  }
}

void MatchingEngine::post(Transfer& transfer) {
  ++pending_;
  if (transfer.sending) return routes_[transfer.peer].unannounced.push_back(&transfer);
  const std::optional<Unexpected> message = unexpected_.take(transfer.peer, transfer.tag);
  if (!message) return posted_.add(transfer);
  deliver(transfer, message->peer, message->envelope,
          [&](std::byte* to) { std::ranges::copy(message->payload, to); });
}

bool MatchingEngine::try_at_once(Transfer& transfer, int spins) {
  const Buffer& buffer = transfer.buffer;
  if (!idle() || transfer.peer == Transfer::kAnyPeer || buffer.bytes() > Envelope::kEagerLimit) {
    return false;
  }
  Route& route = routes_[transfer.peer];
  if (route.sockets) return false;
  PacketChannel& channel = *route.channel;
  if (transfer.sending) {
    if (!transfer.eager ||
        !channel.try_write(announcement(transfer, route), transfer.flat.data())) {
      return false;
    }
    ++route.messages_sent;
  } else {
    if (unexpected_.has_tag(transfer.tag)) return false;
    std::optional<Envelope> next;
    while (!(next = channel.peek()) && spins-- > 0) relax_cpu();
    if (!next || next->kind != Kind::Eager || next->tag != transfer.tag ||
        next->dtype != buffer.dtype || next->count != buffer.count) {
      return false;
    }
    transfer.match(group_, transfer.peer);
    channel.read(*next, transfer.flat.data());
  }
  channel.notify();
  transfer.end(group_, true);
  return true;
}

bool MatchingEngine::progress() {
  bool moved = false;
  poller_.look();
  poller_.clear();
  // Nothing is read while nothing is pending, which spares most messages a copy.
  for (int peer = 0; peer < group_.size() && !idle(); ++peer) {
    TcpChannel* sockets = routes_[peer].sockets;
    const uint64_t before = sockets ? sockets->moved() : 0;
    moved |= move(peer);
    if (!sockets) continue;
    moved |= sockets->moved() != before;
    sockets->watch(poller_, expects_packets(peer));
  }
  return moved;
}

bool MatchingEngine::move(int peer) {
  Route& route = routes_[peer];
  bool news = write(peer);
  if ((!route.sockets || expects_packets(peer)) && read(peer)) {
    write(peer);
    news = true;
  }
  if (!route.taking.empty()) news |= take_offered(route);
  if (news) route.channel->notify();
  return news;
}

// Looking at a socket costs a system call, so only these peers' are looked at.
bool MatchingEngine::expects_packets(int peer) const {
  const Route& route = routes_[peer];
  return !route.awaiting_cts.empty() || !route.filling.empty() || posted_.has_any_for(peer);
}

// Returns whether another packet may be written.
bool MatchingEngine::flush(Route& route) {
  if (!route.channel->flush()) return false;
  if (route.leaving) finish(*std::exchange(route.leaving, nullptr));
  return true;
}

// Goes on with the oldest offer. Returns whether anything moved.
bool MatchingEngine::take_offered(Route& route) {
  Transfer& receive = *route.taking.front();
  const size_t bytes = std::min(kOfferedBytesPerPass, receive.buffer.bytes() - receive.moved);
  copy_bytes(receive.flat.data() + receive.moved,
             heaps_.address(route.local_rank, receive.offer + receive.moved), bytes,
             outgrows_cache(receive.buffer.bytes()));
  receive.moved += bytes;
  // A sender that has revoked its offer has failed, and is about to say why.
  if (receive.moved < receive.buffer.bytes() || heaps_.has_revoked(route.local_rank) ||
      !route.channel->try_write({.kind = Kind::Taken, .id = receive.id}, nullptr)) {
    return bytes > 0;
  }
  finish(pop(route.taking));
  return true;
}

Envelope MatchingEngine::announcement(Transfer& send, const Route& route) const {
  const Buffer& buffer = send.buffer;
  Envelope envelope{Kind::Rts, 0, route.messages_sent, send.tag, buffer.dtype, buffer.count};
  if (send.eager && buffer.bytes() <= Envelope::kEagerLimit) {
    envelope.kind = Kind::Eager;
    envelope.payload_bytes = buffer.bytes();
  } else if (!route.sockets && send.peer != group_.rank()) {
    if (const std::optional<uint64_t> offset = heaps_.offset_of(send.flat.data())) {
      send.offer = *offset;
      envelope.kind = Kind::Offer;
      envelope.payload_bytes = sizeof send.offer;
    } else if (pending_ == 1 && buffer.bytes() > Envelope::kEagerLimit) {
      // The receiver copies this while its Cts travels. A lone send needs no credit for it.
      envelope.payload_bytes = kAnnouncedBytes;
    }
  }
  return envelope;
}

bool MatchingEngine::write(int peer) {
  Route& route = routes_[peer];
  const auto try_write = [&](const Envelope& envelope, const std::byte* payload) {
    return flush(route) && route.channel->try_write(envelope, payload);
  };
  int packets = 0;
  for (; !route.owed_cts.empty(); ++packets) {
    const Envelope cts{.kind = Kind::Cts, .id = route.owed_cts.front()->id};
    if (!try_write(cts, nullptr)) return packets > 0;
    route.filling.push_back(&pop(route.owed_cts));
  }
  for (; !route.unannounced.empty(); ++packets) {
    Transfer& send = *route.unannounced.front();
    const Envelope envelope = announcement(send, route);
    const bool is_offer = envelope.kind == Kind::Offer;
    if (!try_write(envelope, is_offer ? bytes_of_offer(send) : send.flat.data()))
      return packets > 0;
    route.unannounced.pop_front();
    send.id = route.messages_sent++;
    send.moved = is_offer ? 0 : envelope.payload_bytes;
    (envelope.kind == Kind::Eager ? route.leaving : route.awaiting_cts[send.id]) = &send;
  }
  for (; !route.streaming.empty() && packets < kPacketsPerPass; ++packets) {
    Transfer& send = *route.streaming.front();
    const size_t total = send.buffer.bytes();
    const size_t bytes = std::min(route.channel->data_bytes(total), total - send.moved);
    const Envelope data{
        .kind = Kind::Data, .payload_bytes = static_cast<uint32_t>(bytes), .count = total};
    if (!try_write(data, send.flat.data() + send.moved)) break;
    send.moved += bytes;
    if (send.moved == total) route.leaving = &pop(route.streaming);
  }
  flush(route);
  return packets > 0;
}

bool MatchingEngine::read(int peer) {
  Route& route = routes_[peer];
  int packets = 0;
  for (; packets < kPacketsPerPass && !idle(); ++packets) {
    const std::optional<Envelope> envelope = route.channel->peek();
    if (!envelope) break;
    if (envelope->kind == Kind::Cts || envelope->kind == Kind::Taken) {
      const auto send = route.awaiting_cts.extract(envelope->id);
      if (!send) throw std::runtime_error("a peer sent a packet out of turn");
      route.channel->read(*envelope, nullptr);
      envelope->kind == Kind::Cts ? route.streaming.push_back(send.mapped())
                                  : finish(*send.mapped());
    } else if (envelope->kind == Kind::Data) {
      Transfer* receive = route.filling.empty() ? nullptr : route.filling.front();
      if (!receive || envelope->payload_bytes > receive->buffer.bytes() - receive->moved) {
        throw std::runtime_error("a peer sent a packet out of turn");
      }
      if (!route.channel->read(*envelope, receive->flat.data() + receive->moved)) break;
      receive->moved += envelope->payload_bytes;
      if (receive->moved == receive->buffer.bytes()) finish(pop(route.filling));
    } else {
      take_message(peer, *envelope);
    }
  }
  return packets > 0;
}

void MatchingEngine::take_message(int peer, const Envelope& envelope) {
  PacketChannel& channel = *routes_[peer].channel;
  Transfer* receive = posted_.take(peer, envelope.tag);
  if (!receive) {
    Unexpected message{peer, envelope, std::vector<std::byte>(envelope.payload_bytes)};
    channel.read(envelope, message.payload.data());
    return unexpected_.add(std::move(message));
  }
  deliver(*receive, peer, envelope, [&](std::byte* to) { channel.read(envelope, to); });
}

template <class ReadPayload>
void MatchingEngine::deliver(Transfer& receive, int peer, const Envelope& envelope,
                             ReadPayload read_payload) {
  match(receive, peer, envelope);
  Route& route = routes_[peer];
  receive.id = envelope.id;
  if (envelope.kind == Kind::Offer) {
    read_payload(bytes_of_offer(receive));
    return route.taking.push_back(&receive);
  }
  if (envelope.kind == Kind::Rts) {
    route.owed_cts.push_back(&receive);
    if (envelope.payload_bytes > 0 && write(peer)) route.channel->notify();
  }
  read_payload(receive.flat.data());
  receive.moved = envelope.payload_bytes;
  if (envelope.kind == Kind::Eager) finish(receive);
}

// Throws if the two sides differ.
void MatchingEngine::match(Transfer& receive, int peer, const Envelope& envelope) {
  const Buffer& buffer = receive.buffer;
  if (envelope.dtype != buffer.dtype || envelope.count != buffer.count) {
    const int sender = group_.world_ranks()[peer], receiver = group_.world_rank();
    group_.fail_for_mismatch(
        {Failure::Cause::Mismatch,
         sender == receiver ? std::vector{sender} : std::vector{sender, receiver},
         name_ranks({sender}) + " sent " + describe_elements(envelope.dtype, envelope.count) +
             " with tag " + std::to_string(envelope.tag) + ", but " + name_ranks({receiver}) +
             " receives " + describe_elements(buffer.dtype, buffer.count)});
    receive.match(group_, peer);  // Only now, since a closing sender waits for that.
    finish(receive, false);
    group_.raise();
  }
  receive.match(group_, peer);
}

void MatchingEngine::finish(Transfer& transfer, bool succeeded) {
  transfer.end(group_, succeeded);
  transfer.flat = {};
  transfer.buffer.owner.reset();
  --pending_;
  on_end_(transfer, succeeded);
}

void MatchingEngine::announce_end() {
  for (Route& route : routes_) {
    if (route.sockets) route.sockets->announce_end();
  }
}

void MatchingEngine::abandon_unmatched_receives() {
  for (Transfer* receive : posted_.take_all()) finish(*receive, false);
}

void MatchingEngine::abandon_all() {
  abandon_unmatched_receives();
  poller_.clear();
  for (Route& route : routes_) {
    route.channel->cancel();
    if (route.leaving) finish(*std::exchange(route.leaving, nullptr), false);
    if (!route.awaiting_cts.empty()) heaps_.revoke();
    for (auto [id, send] : std::exchange(route.awaiting_cts, {})) finish(*send, false);
    for (auto* stage :
         {&route.unannounced, &route.streaming, &route.owed_cts, &route.filling, &route.taking}) {
      while (!stage->empty()) finish(pop(*stage), false);
    }
  }
}

void MatchingEngine::close() {
  routes_.clear();
  unexpected_ = {};
}

}  // namespace mixcomm
