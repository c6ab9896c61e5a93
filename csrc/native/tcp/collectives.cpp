#include "native/tcp/collectives.h"

#include <algorithm>
#include <bit>

namespace mixcomm {
namespace {

// A busy link leaves no sleeps in which to look for signals. Looking takes the GIL.
constexpr Seconds kSignalsEvery{0.2};

}  // namespace

TcpCollectives::TcpCollectives(Group& group, const Layout& layout, ShmCollectives& shm,
                               TcpConnector& connector)
    : group_(group),
      shm_(shm),
      connector_(connector),
      schedule_(layout, group.rank(), *this),
      peers_(group.size()) {}

void TcpCollectives::run(const FlatCall& flat) {
  call_ = &flat.call;
  signature_ = &flat.call.signature;
  signals_checked_ = Clock::now();
  const Stage call = Stage::of(flat, group_.size());
  signature_->reduction == Reduction::Avg ? average(call) : schedule_.run(call);
}

void TcpCollectives::close() {
  peers_.clear();
  scratch_ = std::vector<std::byte>();
}

void TcpCollectives::average(Stage call) {
  const Scalar scalar = signature_->dtype.scalar();
  const auto divide = [by_count = call.reducer](std::byte* to, const std::byte* from, size_t bytes,
                                                double divisor) {
    by_count({&from, 1, bytes, to, nullptr, divisor});
  };
  double divisor = group_.size();
  std::unique_ptr<std::byte[]> copy;
  // A sum can overflow float16 where the mean does not. Powers of two divide it exactly.
  if (scalar == Scalar::Float16) {
    const double first = std::bit_ceil(static_cast<unsigned>(group_.size()));
    if (call.in != call.out || call.op == Op::ReduceScatter) copy.reset(new std::byte[call.bytes]);
    std::byte* shrunk = copy ? copy.get() : call.out;
    divide(shrunk, std::exchange(call.in, shrunk), call.bytes, first);
    divisor /= first;
  }
  call.reducer = kernels().find_reducer(scalar, Reduction::Sum);
  schedule_.run(call);
  if (call.has_output) divide(call.out, call.out, call_->out->bytes(), divisor);
}

void TcpCollectives::exchange(std::span<const Send> sends, std::span<const Receive> receives) {
  for (const Send& send : sends) sends_.push_back(&send);
  for (const Receive& receive : receives) receives_.push_back(&receive);
  // It is the number of flows that fills a link, whichever peers they lead to.
  const int width = sends.empty() ? 1 : (connector_.streams() - 1) / sends.size() + 1;
  for (;;) {
    poller_.clear();
    std::erase_if(sends_, [&](const Send* send) { return advance(*send, width); });
    std::erase_if(receives_, [&](const Receive* receive) { return advance(*receive); });
    if (sends_.empty() && receives_.empty()) return;
    await_sockets();
  }
}

// Returns whether the message is done. If not, the poller is told what it waits for.
bool TcpCollectives::advance(const Send& send, int width) {
  Peer& to = peer(send.peer);
  if (!to.sending) {
    to.sending = &send;
    to.connection->send(std::bit_cast<Chunk::Label>(*signature_), send.data, send.bytes, width);
  }
  if (to.sending != &send) return false;
  if (to.connection->push()) to.sending = nullptr;
  to.connection->watch_sending(poller_);
  return !to.sending;
}

bool TcpCollectives::advance(const Receive& receive) {
  Peer& from = peer(receive.peer);
  StripedConnection& connection = *from.connection;
  if (!from.receiving) from.receiving = &receive;
  if (from.receiving != &receive) return false;
  if (const Chunk* head = connection.is_receiving() ? nullptr : connection.peek()) {
    verify(*head, receive);
    connection.receive(receive.data, receive.reducer, receive.mine);
  }
  if (connection.is_receiving() && connection.pull()) {
    from.receiving = nullptr;
    return true;
  }
  if (!connection.is_receiving() && connection.has_ended())
    connector_.raise_disconnect(receive.peer, 0);
  connection.watch_receiving(poller_);
  return false;
}

void TcpCollectives::verify(const Chunk& head, const Receive& receive) {
  const auto theirs = std::bit_cast<Signature>(head.label);
  if (theirs != *signature_) group_.raise_mismatch(*signature_, theirs);
  if (head.total == receive.bytes) return;
  const int sender = group_.world_ranks()[receive.peer], receiver = group_.world_rank();
  const size_t size = theirs.dtype.size();
  group_.fail({Failure::Kind::Mismatch,
               {sender, receiver},
               "ranks disagree on the counts of call " + std::to_string(theirs.number) + ", " +
                   name_in(kOpNames, theirs.op) + ":\n  " + name_ranks({sender}) + " sends " +
                   std::to_string(head.total / size) + " elements to " + name_ranks({receiver}) +
                   ", which expects " + std::to_string(receive.bytes / size)});
  group_.raise();
}

void TcpCollectives::await_sockets() {
  const auto start = Clock::now();
  if (start - signals_checked_ > kSignalsEvery) {
    group_.check();
    check_signals();
    signals_checked_ = start;
  }
  if (poller_.expects_more()) {
    // Connections are being made, which the next pass looks after.
    poller_.sleep_unless([] { return false; }, Seconds(0.001));
    poller_.look();
    return;
  }
  // As if oversubscribed: the kernel needs a core too, for the network.
  wait_until([&] { return poller_.look(); }, poller_, true, [&] { group_.check(); });
}

TcpCollectives::Peer& TcpCollectives::peer(int rank) {
  Peer& peer = peers_[rank];
  if (!peer.connection) {
    peer.connection.emplace(connector_, rank, TcpConnector::Purpose::Collectives,
                            group_.rank() > rank);
  }
  return peer;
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
