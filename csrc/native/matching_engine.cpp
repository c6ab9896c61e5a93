#include "native/matching_engine.h"

#include <algorithm>

namespace mixcomm {
namespace {

using Kind = Envelope::Kind;

// Bounds one pass over a pipe, so that a busy peer does not starve the others.
constexpr int kPacketsPerPass = 8;

bool wants(const Transfer& receive, int peer, const Envelope& envelope) {
  return receive.tag == envelope.tag &&
         (receive.peer == peer || receive.peer == Transfer::kAnyPeer);
}

Transfer& pop(std::deque<Transfer*>& queue) {
  Transfer& first = *queue.front();
  queue.pop_front();
  return first;
}

bool holds(const std::deque<Transfer*>& queue, const Transfer& transfer) {
  return std::ranges::find(queue, &transfer) != queue.end();
}

// Bells and cursors come first and lie close together, since all of them get polled.
size_t rings_offset(size_t ranks) {
  return round_up(ranks * kApart + ranks * ranks * sizeof(RingBuffer::Cursors), kPage);
}

}  // namespace

size_t MatchingEngine::bytes_for(int ranks) {
  return rings_offset(ranks) + RingBuffer::kBytes * ranks * ranks;
}

MatchingEngine::MatchingEngine(std::byte* memory, Group& group, const Layout& layout,
                               TcpConnector* connector)
    : group_(group),
      bell_(reinterpret_cast<Bell*>(memory)[layout.local_rank(group.rank())].bell),
      routes_(group.size()) {
  const size_t ranks = layout.neighbours(group.rank()).size(), me = layout.local_rank(group.rank());
  auto* bells = reinterpret_cast<Bell*>(memory);
  auto* cursors = reinterpret_cast<RingBuffer::Cursors*>(bells + ranks);
  const auto pipe = [&](size_t from, size_t to) {
    const size_t index = to * ranks + from;
    return RingBuffer(cursors[index], memory + rings_offset(ranks) + index * RingBuffer::kBytes);
  };
  for (int peer = 0; peer < group.size(); ++peer) {
    Route& route = routes_[peer];
    if (layout.host_of(peer) == layout.host_of(group.rank())) {
      const size_t other = layout.local_rank(peer);
      route.channel =
          std::make_unique<ShmChannel>(pipe(me, other), pipe(other, me), bells[other].bell);
    } else {
      route.channel.reset(route.sockets = new TcpChannel(*connector, peer));
    }
  }
}

void MatchingEngine::post(Transfer& transfer) {
  ++pending_;
  if (transfer.sending) return routes_[transfer.peer].unannounced.push_back(&transfer);
  const auto early = std::ranges::find_if(unexpected_, [&](const Unexpected& message) {
    return wants(transfer, message.peer, message.envelope);
  });
  if (early == unexpected_.end()) return unmatched_.push_back(&transfer);
  if (match(transfer, early->peer, early->envelope)) {
    std::ranges::copy(early->payload, transfer.flat.data());
    finish(transfer);
  }
  unexpected_.erase(early);
}

bool MatchingEngine::progress() {
  bool moved = false;
  poller_.look();
  poller_.clear();
  // Nothing is read while nothing is pending, which holds back a sender that runs ahead.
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
  if (news) route.channel->notify();
  return news;
}

// Looking at a socket costs a system call, so only these peers' are looked at.
bool MatchingEngine::expects_packets(int peer) const {
  const Route& route = routes_[peer];
  return !route.offered.empty() || !route.filling.empty() ||
         std::ranges::any_of(unmatched_, [&](const Transfer* receive) {
           return receive->peer == peer || receive->peer == Transfer::kAnyPeer;
         });
}

// Returns whether another packet may be written.
bool MatchingEngine::flush(Route& route) {
  if (!route.channel->flush()) return false;
  if (route.leaving) finish(*std::exchange(route.leaving, nullptr));
  return true;
}

bool MatchingEngine::write(int peer) {
  Route& route = routes_[peer];
  const auto try_write = [&](const Envelope& envelope, const std::byte* payload) {
    return flush(route) && route.channel->try_write(envelope, payload);
  };
  int packets = 0;
  for (; !route.unaccepted.empty(); ++packets) {
    const Envelope accept{.kind = Kind::Cts, .id = route.unaccepted.front()->offer};
    if (!try_write(accept, nullptr)) return packets > 0;
    route.filling.push_back(&pop(route.unaccepted));
  }
  for (; !route.unannounced.empty(); ++packets) {
    Transfer& send = *route.unannounced.front();
    const bool whole = send.buffer.bytes() <= Envelope::kEagerLimit;
    const Envelope envelope{whole ? Kind::Eager : Kind::Rts,
                            static_cast<uint32_t>(whole ? send.buffer.bytes() : 0),
                            route.messages_sent,
                            send.tag,
                            send.buffer.dtype,
                            send.buffer.count};
    if (!try_write(envelope, send.flat.data())) return packets > 0;
    route.unannounced.pop_front();
    send.offer = route.messages_sent++;
    whole ? void(route.leaving = &send) : route.offered.push_back(&send);
  }
  for (; !route.streaming.empty() && packets < kPacketsPerPass; ++packets) {
    Transfer& send = *route.streaming.front();
    const size_t bytes = std::min(route.channel->longest_data(), send.buffer.bytes() - send.moved);
    const Envelope data{.kind = Kind::Data, .payload_bytes = static_cast<uint32_t>(bytes)};
    if (!try_write(data, send.flat.data() + send.moved)) break;
    send.moved += bytes;
    if (send.moved == send.buffer.bytes()) route.leaving = &pop(route.streaming);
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
    if (envelope->kind == Kind::Cts) {
      const auto send = std::ranges::find(route.offered, envelope->id, &Transfer::offer);
      if (send == route.offered.end()) throw std::runtime_error("a peer sent a packet out of turn");
      route.streaming.push_back(*send);
      route.offered.erase(send);
      route.channel->read(*envelope, nullptr);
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
  Channel& channel = *routes_[peer].channel;
  const auto found = std::ranges::find_if(
      unmatched_, [&](const Transfer* receive) { return wants(*receive, peer, envelope); });
  if (found == unmatched_.end()) {
    unexpected_.push_back({peer, envelope, std::vector<std::byte>(envelope.payload_bytes)});
    channel.read(envelope, unexpected_.back().payload.data());
    return;
  }
  Transfer& receive = **found;
  unmatched_.erase(found);
  const bool whole = match(receive, peer, envelope);
  channel.read(envelope, receive.flat.data());
  if (whole) finish(receive);
}

// Returns whether the envelope's payload is the whole message. Throws if the two sides differ.
bool MatchingEngine::match(Transfer& receive, int peer, const Envelope& envelope) {
  receive.peer = peer;
  const Buffer& buffer = receive.buffer;
  if (envelope.dtype != buffer.dtype || envelope.count != buffer.count) {
    const int sender = group_.world_ranks()[peer], receiver = group_.world_rank();
    group_.fail({Failure::Kind::Mismatch,
                 sender == receiver ? std::vector{sender} : std::vector{sender, receiver},
                 name_ranks({sender}) + " sent " +
                     describe_elements(envelope.dtype, envelope.count) + " with tag " +
                     std::to_string(envelope.tag) + ", but " + name_ranks({receiver}) +
                     " receives " + describe_elements(buffer.dtype, buffer.count)});
    finish(receive, Transfer::State::Abandoned);
    group_.raise();
  }
  Route& route = routes_[peer];
  route.channel->note_match();
  if (envelope.kind == Kind::Eager) return true;
  receive.offer = envelope.id;
  route.unaccepted.push_back(&receive);
  return false;
}

void MatchingEngine::finish(Transfer& transfer, Transfer::State state) {
  if (state == Transfer::State::Done && !transfer.sending)
    transfer.flat.write_back(transfer.buffer);
  transfer.flat = {};
  transfer.buffer.owner.reset();
  transfer.state = state;
  if (transfer.entry) {
    using enum Record::Outcome;
    transfer.entry->end(state == Transfer::State::Done ? Done : Failed, transfer.peer);
  }
  --pending_;
}

bool MatchingEngine::is_matched(const Transfer& transfer) const {
  if (transfer.state != Transfer::State::Pending) return true;
  if (!transfer.sending) return !holds(unmatched_, transfer);
  const Route& route = routes_[transfer.peer];
  return route.leaving == &transfer || holds(route.streaming, transfer);
}

bool MatchingEngine::all_sends_settled() const {
  for (int peer = 0; peer < group_.size(); ++peer) {
    const Route& route = routes_[peer];
    if (route.messages_sent == 0 || group_.presence(peer) != Group::Presence::Here) continue;
    if (!route.channel->is_settled(route.messages_sent)) return false;
  }
  return true;
}

std::vector<int> MatchingEngine::left_with_sends_unmatched() const {
  std::vector<int> peers;
  for (int peer = 0; peer < group_.size(); ++peer) {
    const Route& route = routes_[peer];
    if (route.sockets || route.messages_sent == 0) continue;
    if (group_.presence(peer) != Group::Presence::Here &&
        !route.channel->is_settled(route.messages_sent)) {
      peers.push_back(peer);
    }
  }
  return peers;
}

bool MatchingEngine::has_heard_all_of(int peer) {
  return routes_[peer].channel->has_delivered_all();
}

void MatchingEngine::abandon_unmatched_receives() {
  while (!unmatched_.empty()) finish(pop(unmatched_), Transfer::State::Abandoned);
}

void MatchingEngine::abandon_all() {
  abandon_unmatched_receives();
  poller_.clear();
  for (Route& route : routes_) {
    if (route.leaving) finish(*std::exchange(route.leaving, nullptr), Transfer::State::Abandoned);
    for (auto* stage : {&route.unannounced, &route.offered, &route.streaming, &route.unaccepted,
                        &route.filling}) {
      while (!stage->empty()) finish(pop(*stage), Transfer::State::Abandoned);
    }
  }
}

}  // namespace mixcomm
