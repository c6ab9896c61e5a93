#include "native/tcp/striped_channel.h"

#include <netinet/in.h>
#include <netinet/tcp.h>

#include <algorithm>

namespace mixcomm {
namespace {

// A shorter message is one chunk.
constexpr size_t kStripedBytes = 256 << 10;
// Short chunks keep a slow stream from holding up the end of a message, or another channel. Long
// ones cost fewer system calls and part-filled packets, so a stream that keeps up gets up to 8 MiB
// at a time. For 16 MiB there and back on a free link, that measured level with an uncut message,
// 2 MiB 6% slower, and 512 KiB 12% slower.
constexpr size_t kShortestChunk = 32 << 10;
constexpr int kMostDoublings = 8;
static_assert(kShortestChunk << kMostDoublings == Chunk::kLongest);
// A stream whose round trips take longer is not keeping up, even if it takes all that it is given:
// the queue of a shaped flow can swallow a whole message.
constexpr uint32_t kLaggingMicroseconds = 500;

bool lags(const Descriptor& socket) {
  tcp_info info{};
  socklen_t length = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &length);
  return info.tcpi_rtt > kLaggingMicroseconds;
}

}  // namespace

// The connection's lock, which notes at its end where the channel stands.
class StripedChannel::Lock : TcpConnection::Lock {
 public:
  explicit Lock(StripedChannel& channel)
      : TcpConnection::Lock(channel.connection_, &channel.member_), channel_(channel) {}
  ~Lock() {
    StripedChannel& it = channel_;
    it.member_.is_sending = it.outgoing_.has_value();
    it.connection_.set_busy(it.member_,
                            it.outgoing_ || it.is_receiving() || it.member_.expects_head);
    it.moved_ = it.queued_bytes_ - it.backlog_ + it.member_.incoming.moved();
  }

 private:
  StripedChannel& channel_;
};

StripedChannel::StripedChannel(TcpEndpoint& endpoint, int peer, TcpConnection& connection,
                               Wakeup* wakeup)
    : endpoint_(endpoint),
      peer_(peer),
      connection_(connection),
      id_(endpoint.group().channel().id()),
      meter_(endpoint.traffic().data()),
      member_{{id_, meter_}, wakeup} {
  const Lock lock(*this);
  connection_.join(id_, member_);
}

StripedChannel::~StripedChannel() {
  cancel();
  const Lock lock(*this);
  Group& group = endpoint_.group();
  if (group.failed()) {
    connection_.expect_unread();
  } else if (messages_sent_ > 0 && group.presence(peer_) == Presence::Here) {
    connection_.owe_delivery();
  }
}

void StripedChannel::cancel() {
  const Lock lock(*this);
  for (TcpStream& stream : connection_.streams()) stream.withdraw(backlog_);
  connection_.leave(id_);
  outgoing_.reset();
  receiving_width_ = 0;
  member_.expects_head = false;
}

void StripedChannel::send(const Chunk::Label& label, const std::byte* data, size_t bytes,
                          int width) {
  const bool is_short = bytes < kStripedBytes;
  const uint32_t streams = is_short ? 1 : width;
  outgoing_ = {{label, bytes, 0, is_short ? bytes : 0, messages_sent_++, streams, id_}, data};
  if (is_open()) connection_.streams()[0].writable = true;
}

bool StripedChannel::push() {
  if (!outgoing_) return true;
  const Lock lock(*this);
  Outgoing& message = *outgoing_;
  const std::span streams = connection_.streams().first(message.head.width);
  if (!message.announced) connection_.note_contention(member_);
  message.spares_first = streams.size() > 1 && connection_.is_contended();
  if (!message.announced && !announce(streams[0])) return false;
  // A stream gets a chunk only while those before it lag: one stream is cheaper than several.
  bool dealing = message.has_more();
  for (TcpStream& stream : streams) {
    stream.write();
    if (dealing && message.may_use(stream) && stream.queued.empty() && connection_.open(stream) &&
        stream.writable) {
      dealing = !deal(stream);
    }
    check(stream, stream.holds(backlog_) || (stream.index == 0 && message.has_more()));
  }
  if (backlog_ == 0 && !message.has_more()) outgoing_.reset();
  return !outgoing_;
}

// The head is queued behind what other channels have there, so that they cannot starve it.
bool StripedChannel::announce(TcpStream& first) {
  if (!connection_.open(first)) return check(first, true), false;
  Outgoing& message = *outgoing_;
  message.announced = true;
  message.dealt = message.head.length;
  first.queue(message.head, message.data, backlog_);
  count_sent(first, message.head);
  // A long message's head shares a packet with the chunk that follows it at once.
  first.write(message.has_more() && message.may_use(first) ? MSG_MORE : 0);
  return true;
}

// Returns whether the stream keeps up, or took the last chunk.
bool StripedChannel::deal(TcpStream& stream) {
  Outgoing& message = *outgoing_;
  Chunk chunk = message.head;
  chunk.offset = message.dealt;
  chunk.length = std::min(kShortestChunk << stream.doublings, chunk.total - chunk.offset);
  const uint64_t before = stream.bytes_written;
  stream.queue(chunk, message.data, backlog_);
  stream.write();
  if (stream.bytes_written == before) return stream.withdraw(backlog_), false;
  count_sent(stream, chunk);
  message.dealt += chunk.length;
  const bool keeps_up = stream.queued.empty() && !lags(stream.socket);
  if (!keeps_up) restore_bbr_if_far(stream.socket, connection_.streams()[0].socket);
  stream.doublings = std::clamp(stream.doublings + (keeps_up ? 1 : -1), 0, kMostDoublings);
  return keeps_up || !message.has_more();
}

void StripedChannel::count_sent(const TcpStream& stream, const Chunk& chunk) {
  queued_bytes_ += sizeof chunk + chunk.length;
  meter_.count(stream.index, &Traffic::sent, chunk);
}

void StripedChannel::watch_sending(Poller& poller) {
  if (!outgoing_) return;
  const Lock lock(*this);
  const uint32_t width = outgoing_->announced ? outgoing_->head.width : 1;
  for (TcpStream& stream : connection_.streams().first(width)) {
    const bool deals = outgoing_->has_more() && outgoing_->may_use(stream);
    if (deals || !outgoing_->announced || stream.holds(backlog_)) stream.watch(POLLOUT, poller);
  }
}

std::optional<Chunk> StripedChannel::peek() {
  const Lock lock(*this);
  TcpStream& first = connection_.streams()[0];
  const Reassembly& incoming = member_.incoming;
  connection_.read(first, &incoming);
  const Chunk* head = incoming.head(first);
  member_.expects_head = !head;
  has_ended_ = !head && first.has_ended;
  if (!head) return check(first, false), std::nullopt;
  if (!head->is_head(incoming.messages(), endpoint_.streams())) raise_disconnect(EPROTO);
  return *head;
}

void StripedChannel::receive(const Chunk& head, std::byte* to, Reducer reducer,
                             const std::byte* mine) {
  const Lock lock(*this);
  receiving_width_ = head.width;
  member_.incoming.begin(head.total, to, reducer, mine);
}

bool StripedChannel::pull() {
  if (!is_receiving()) return true;
  const Lock lock(*this);
  Reassembly& incoming = member_.incoming;
  const std::span streams = connection_.streams().first(receiving_width_);
  for (TcpStream& stream : streams) connection_.read(stream, &incoming);
  if (incoming.is_corrupt()) raise_disconnect(EPROTO);
  if (incoming.finish()) return receiving_width_ = 0, true;
  const bool can_go_on = !std::ranges::all_of(streams, &TcpStream::has_ended);
  for (const TcpStream& stream : streams) {
    const bool is_cut = stream.chunk && incoming.owns(*stream.chunk) && incoming.needs(stream);
    check(stream, stream.has_ended && (is_cut || !can_go_on));
  }
  return false;
}

void StripedChannel::watch_receiving(Poller& poller) {
  const Lock lock(*this);
  for (TcpStream& stream : connection_.streams().first(std::max(receiving_width_, 1u))) {
    if (member_.incoming.needs(stream)) stream.watch(POLLIN, poller);
  }
}

bool StripedChannel::was_accepted() {
  if (is_open()) return true;
  const Lock lock(*this);
  return connection_.open(connection_.streams()[0]);
}

// A stream that is not needed may well have broken because the peer has finished without it.
void StripedChannel::check(const TcpStream& stream, bool is_needed) {
  if ((stream.error || stream.has_ended) && is_needed) raise_disconnect(stream.error);
  if (stream.error) endpoint_.diagnose_disconnect(peer_, connection_.address(), stream.error);
}

void StripedChannel::raise_disconnect(int error) {
  endpoint_.raise_disconnect(peer_, connection_.address(), error);
}

}  // namespace mixcomm
