#include "native/tcp/connection.h"

#include <algorithm>

namespace mixcomm {

using Purpose = TcpConnector::Purpose;

// Long enough to span the gaps between a training step's short calls.
constexpr Seconds kContentionTime{2};

TcpConnection::Lock::Lock(TcpConnection& connection, const Member* holder)
    : lock_(connection.mutex_),
      connection_(connection),
      holder_(holder),
      moved_before_(connection.moved()) {}

TcpConnection::Lock::~Lock() {
  for (const Member* member : connection_.busy_) {
    if (member != holder_ && member->wakeup && connection_.moved() != moved_before_) {
      member->wakeup->signal();
    }
  }
}

TcpConnection::TcpConnection(TcpConnector& connector, int peer, Purpose purpose, bool connects)
    : connector_(connector),
      peer_(peer),
      purpose_(purpose),
      connects_(connects),
      streams_(connector.streams()),
      may_have_unread_(purpose == Purpose::Messages) {
  for (TcpStream& stream : streams_) stream.index = &stream - streams_.data();
}

void TcpConnection::join(uint64_t channel, Member& member) {
  members_[channel] = &member;
  was_shared_ |= members_.size() > 1;
}

void TcpConnection::set_busy(Member& member, bool is_busy) {
  std::erase(busy_, &member);
  if (is_busy) busy_.push_back(&member);
}

void TcpConnection::note_contention(const Member& sender) {
  const auto sends = [&](const Member* other) { return other != &sender && other->is_sending; };
  if (std::ranges::any_of(busy_, sends)) contended_until_ = from_now(kContentionTime);
}

bool TcpConnection::open(TcpStream& stream) {
  if (stream.is_open || stream.has_ended) return stream.is_usable();
  if (!stream.socket && connects_) {
    stream.socket = bound_socket(address().source_ip);
    if (const int error = begin_connecting(stream.socket, address().ip, address().port)) {
      return stream.fail(error), false;
    }
  } else if (!stream.socket) {
    stream.socket = connector_.accept_from(peer_, purpose_, stream.index);
  }
  if (!stream.socket || !stream.writable) return false;
  if (connects_) {
    const TcpConnector::Hello hello = connector_.hello(peer_, purpose_, stream.index);
    if (send(stream.socket.get(), &hello, sizeof hello, MSG_NOSIGNAL) < 0) {
      stream.writable = false;
      if (!would_block()) stream.fail(errno);
      return false;
    }
  }
  return is_open_ = stream.is_open = true;
}

void TcpConnection::read(TcpStream& stream, const Reassembly* reader) {
  // No poll would announce a chunk that is already in the inbox.
  do {
    if (reader && !reader->needs(stream)) return;
    if (!stream.is_open) open(stream);
    if (!stream.read_header()) return;
    if (reader && !reader->needs(stream)) return;
    Member* const owner = member(stream.chunk->channel);
    if (owner && owner->incoming.can_take(stream)) {
      owner->incoming.take(stream);
    } else if (auto chunk = stream.set_aside(); chunk && owner) {
      owner->incoming.take(std::move(*chunk));
    }
  } while (!stream.chunk && stream.inbox.has_header());
}

bool TcpConnection::tend() {
  const Lock lock(*this, nullptr);
  const uint64_t before = moved();
  // The peer drops a stream that stays silent for long, if strangers need its place.
  for (TcpStream& stream : streams_) {
    if (!stream.socket || stream.is_open) continue;
    stream.writable = true;
    open(stream);
  }
  if (streams_[0].bytes_read == read_when_tended_) read_ahead();
  read_when_tended_ = streams_[0].bytes_read;
  return moved() != before;
}

// A message that may leave before it is waited for must not stick behind another channel's.
void TcpConnection::read_ahead() {
  TcpStream& first = streams_[0];
  first.readable = true;
  if (purpose_ == Purpose::Messages) {
    if (was_shared_ && (first.is_open || !connects_)) read(first, nullptr);
    return;
  }
  for (const Member* member : busy_) {
    if (member->expects_head) read(first, &member->incoming);
  }
}

void TcpConnection::owe_delivery() {
  owed_.clear();
  for (const TcpStream& stream : streams_) owed_.push_back(stream.bytes_written);
}

void TcpConnection::close(const Deadline& deadline) {
  const std::lock_guard lock(mutex_);
  // Closing a socket with unread data resets it, and what the peer's host lacks is then lost.
  for (size_t i = 0; may_have_unread_ && i < owed_.size(); ++i) {
    pollfd hang_up{streams_[i].socket.get(), 0, 0};
    while (streams_[i].acknowledged() < owed_[i] && !deadline.passed() &&
           poll(&hang_up, 1, 1) <= 0) {
    }
  }
  streams_.clear();
}

TcpConnection::Member* TcpConnection::member(uint64_t channel) const {
  const auto found = members_.find(channel);
  return found == members_.end() ? nullptr : found->second;
}

// Grows whenever there is news for a member.
uint64_t TcpConnection::moved() const {
  uint64_t sum = 0;
  for (const TcpStream& stream : streams_) {
    sum += stream.bytes_written + stream.bytes_read + stream.is_open + stream.has_ended;
  }
  return sum;
}

}  // namespace mixcomm
