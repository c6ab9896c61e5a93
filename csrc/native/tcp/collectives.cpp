#include "native/tcp/collectives.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace mixcomm {
namespace {

// A busy link leaves no sleeps in which to look for signals. Looking takes the GIL.
constexpr Seconds kSignalsEvery{0.2};
// How often a waiter looks for a stream that its peer may yet connect.
constexpr Seconds kAcceptEvery{0.001};
// Up to this size, another step takes longer than sending the tensor once more: 30 µs at 10 Gbit/s.
constexpr size_t kShortAverageBytes = 32 << 10;
// How much of a 16-bit tensor is widened at a time, which bounds the memory. Among many ranks, the
// least for each part keeps a ring's messages long.
constexpr size_t kWidenedSegmentBytes = 2 << 20, kLeastWidenedPartBytes = 128 << 10;

}  // namespace

TcpCollectives::TcpCollectives(Group& group, const Layout& layout, ShmCollectives& shm,
                               Transport& transport, TcpEndpoint& endpoint)
    : group_(group),
      shm_(shm),
      streams_(endpoint.streams()),
      schedule_(layout, group.rank(), *this),
      peers_(group.size()) {
  for (int peer = 0; peer < group.size(); ++peer) {
    if (layout.host_of(peer) == layout.host_of(group.rank())) continue;
    TcpConnection& connection = transport.connections(group.world_ranks()[peer]).collectives;
    peers_[peer].channel.emplace(endpoint, peer, connection, &wakeup_);
  }
}

void TcpCollectives::run(const FlatCall& flat) {
  call_ = &flat.call;
  signature_ = &flat.call.signature;
  signals_checked_ = Clock::now();
  const Stage call = Stage::of(flat, group_.size());
  signature_->reduction == Reduction::Avg ? average(call) : schedule_.run(call);
}

void TcpCollectives::confirm_last_call() {
  group_.check();  // A failed call leaves messages listed whose memory is gone.
  exchange({}, {});
}

void TcpCollectives::close() {
  peers_.clear();
  scratch_ = std::vector<std::byte>();
  widened_ = std::vector<std::byte>();
}

// A sum of float16 can overflow where the mean does not, and dividing first would lose the small
// values, so it travels in float32. bfloat16 has the range to be spared that, as a rule.
void TcpCollectives::average(Stage call) {
  const Scalar scalar = signature_->dtype.scalar();
  if (scalar == Scalar::Float16) return average_in_float32(call, kernels().float16);
  if (scalar == Scalar::BFloat16 &&
      (call.bytes <= kShortAverageBytes || sum_may_overflow_bfloat16(call))) {
    return average_in_float32(call, kernels().bfloat16);
  }
  const Reducer divide =
      std::exchange(call.reducer, kernels().find_reducer(scalar, Reduction::Sum));
  schedule_.run(call);
  if (!call.has_output) return;
  divide(
      {&call.out, 1, call_->out->bytes(), call.out, nullptr, static_cast<double>(group_.size())});
}

// A collective: all ranks get the same answer.
bool TcpCollectives::sum_may_overflow_bfloat16(const Stage& call) {
  uint16_t largest = kernels().largest_magnitude(call.in, call.bytes / 2);
  auto* bytes = reinterpret_cast<std::byte*>(&largest);
  schedule_.run({.op = Op::AllReduce,
                 .out = bytes,
                 .in = bytes,
                 .bytes = sizeof largest,
                 .reducer = kernels().find_reducer(Scalar::UInt16, Reduction::Max)});
  // Rounding at most doubles what a term adds to the sum.
  return !std::isfinite(std::bit_cast<float>(uint32_t{largest} << 16) * (2 * group_.size()));
}

void TcpCollectives::average_in_float32(const Stage& call, const Conversions& conversions) {
  const int ranks = group_.size();
  if (call.op == Op::AllReduce && call.bytes > kShortAverageBytes) {
    // Only the sums need be wide: the results go round in 16 bits.
    const Parts parts(call.bytes, ranks);
    std::byte* mine = call.out + parts[group_.rank()].offset;
    average_in_float32({.op = Op::ReduceScatter, .out = mine, .in = call.in, .parts = parts},
                       conversions);
    return schedule_.run(
        {.op = Op::AllGather, .out = call.out, .in = mine, .bytes = call.bytes, .parts = parts});
  }
  // A segment is the same piece of every part. Unless it is scattered, the tensor is one part.
  const bool scatters = call.op == Op::ReduceScatter;
  const int part_count = scatters ? ranks : 1, my_part = scatters ? group_.rank() : 0;
  const Parts parts = scatters ? call.parts : Parts(call.bytes, 1);
  const size_t width =
      std::max(std::bit_floor(kWidenedSegmentBytes / part_count), kLeastWidenedPartBytes);
  const float factor = headroom_factor(ranks);
  size_t at = 0;
  do {
    Stage sum{.op = call.op,
              .root = call.root,
              .has_output = call.has_output,
              .reducer = kernels().find_reducer(Scalar::Float32, Reduction::Sum)};
    for (int i = 0; i < part_count; ++i) {
      const size_t length = 2 * parts[i].piece(at, width).length;
      sum.parts.add({sum.bytes, length});
      sum.bytes += length;
    }
    if (widened_.size() < sum.bytes) widened_ = std::vector<std::byte>(sum.bytes);
    for (int i = 0; i < part_count; ++i) {
      const Extent piece = parts[i].piece(at, width);
      conversions.widen(widened_.data() + sum.parts[i].offset, call.in + piece.offset,
                        piece.length / 2, factor);
    }
    const Extent mine = sum.parts[my_part];
    sum.in = widened_.data();
    sum.out = call.has_output ? widened_.data() + mine.offset : nullptr;
    schedule_.run(sum);
    if (call.has_output && mine.length > 0) {
      conversions.narrow(call.out + at, sum.out, mine.length / 4, ranks * factor);
    }
  } while ((at += width) < parts.longest());
}

void TcpCollectives::exchange(std::span<const Send> sends, std::span<const Receive> receives) {
  for (const Send& send : sends) sends_.push_back(&send);
  if (late_) receives_.push_back(&late_->receive);
  for (const Receive& receive : receives) receives_.push_back(&receive);
  try {
    // It is the number of flows that fills a link, whichever peers they lead to.
    finish_exchange(sends.empty() ? 1 : (streams_ - 1) / sends.size() + 1);
  } catch (...) {
    // Other communicators' threads would go on with these messages.
    for (Peer& peer : peers_) {
      if (peer.channel) peer.channel->cancel();
    }
    throw;
  }
}

void TcpCollectives::finish_exchange(int width) {
  for (bool spins = true;; spins = await_sockets(spins)) {
    poller_.clear();
    std::erase_if(sends_, [&](const Send* send) { return advance(*send, width); });
    std::erase_if(receives_, [&](const Receive* receive) { return advance(*receive); });
    if (sends_.empty() && receives_.empty()) return late_.reset();
  }
}

void TcpCollectives::receive_later(int peer) {
  late_ = {{peer, nullptr, 0}, *signature_};
  peers_[peer].channel->peek();  // From now on, the connection keeps the way clear for it.
}

// Returns whether the message is done. If not, the poller is told what it waits for.
bool TcpCollectives::advance(const Send& send, int width) {
  Peer& to = peers_[send.peer];
  if (!to.sending) {
    to.sending = &send;
    to.channel->send(std::bit_cast<Chunk::Label>(*signature_), send.data, send.bytes, width);
  }
  if (to.sending != &send) return false;
  if (to.channel->push()) to.sending = nullptr;
  to.channel->watch_sending(poller_);
  return !to.sending;
}

bool TcpCollectives::advance(const Receive& receive) {
  Peer& from = peers_[receive.peer];
  StripedChannel& channel = *from.channel;
  if (!from.receiving) {
    from.receiving = &receive;
    channel.expect_message();
  }
  if (from.receiving != &receive) return false;
  if (const auto head = channel.is_receiving() ? std::nullopt : channel.peek()) {
    verify(*head, receive);
    channel.receive(*head, receive.data, receive.reducer, receive.mine);
  }
  if (channel.is_receiving() && channel.pull()) {
    from.receiving = nullptr;
    return true;
  }
  if (channel.has_ended()) channel.raise_disconnect(0);
  channel.watch_receiving(poller_);
  return false;
}

void TcpCollectives::verify(const Chunk& head, const Receive& receive) {
  const auto theirs = std::bit_cast<Signature>(head.label);
  const Signature& mine = late_ && &receive == &late_->receive ? late_->signature : *signature_;
  if (theirs != mine) group_.raise_mismatch(mine, theirs);
  if (head.total == receive.bytes) return;
  const int sender = group_.world_ranks()[receive.peer], receiver = group_.world_rank();
  const size_t size = theirs.dtype.size();
  group_.fail_for_mismatch(
      {Failure::Cause::Mismatch,
       {sender, receiver},
       "ranks disagree on the counts of call " + std::to_string(theirs.number) + ", " +
           name_in(kOpNames, theirs.op) + ":\n  " + name_ranks({sender}) + " sends " +
           std::to_string(head.total / size) + " elements to " + name_ranks({receiver}) +
           ", which expects " + std::to_string(receive.bytes / size)});
  group_.raise();
}

// Returns whether a socket is ready. If none is, the peer is late, and not worth spinning for.
bool TcpCollectives::await_sockets(bool spins) {
  const auto start = Clock::now();
  if (start - signals_checked_ > kSignalsEvery) {
    group_.check();
    check_signals();
    signals_checked_ = start;
  }
  // No socket announces a new connection, which the next pass looks for.
  const Deadline next_pass(poller_.expects_more() ? std::optional(kAcceptEvery) : std::nullopt);
  if (next_pass.is_set() && !spins) {
    poller_.sleep_unless([] { return false; }, kAcceptEvery);
    return poller_.look();
  }
  bool ready = false;
  // As if oversubscribed: the kernel needs a core too, for the network.
  wait_until([&] { return (ready = poller_.look()) || next_pass.passed(); }, poller_, true,
             [&] { group_.check(); });
  return ready;
}

void TcpCollectives::copy(std::byte* to, const std::byte* from, size_t bytes) {
  copy_bytes(to, from, bytes);
}

void TcpCollectives::clear(std::byte* to, size_t bytes) { std::fill_n(to, bytes, std::byte{}); }

void TcpCollectives::combine(Reducer reducer, std::byte* to, const std::byte* first,
                             const std::byte* second, size_t bytes) {
  const std::byte* sources[] = {first, second};
  reducer({sources, 2, bytes, to});
}

std::byte* TcpCollectives::scratch(size_t bytes) {
  if (scratch_.size() < bytes) scratch_ = std::vector<std::byte>(bytes);
  return scratch_.data();
}

}  // namespace mixcomm
