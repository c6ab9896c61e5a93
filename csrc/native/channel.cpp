#include "native/channel.h"

#include "control/wire.h"

namespace mixcomm {

bool TcpChannel::try_write(const Envelope& envelope, const std::byte* payload) {
  if (!out_) out_ = theirs_.was_accepted() ? &theirs_ : &ours_;
  if (!out_->push()) return false;
  out_->send(std::bit_cast<Chunk::Label>(envelope), payload, envelope.payload_bytes,
             endpoint_.streams());
  out_->push();
  return true;
}

// The peer's first packet shows which connection it writes to.
std::optional<Chunk> TcpChannel::peek_head() {
  if (in_) return in_->peek();
  if (const auto head = theirs_.peek()) return in_ = &theirs_, head;
  if (const auto head = ours_.is_open() ? ours_.peek() : std::nullopt) return in_ = &ours_, head;
  return std::nullopt;
}

std::optional<Envelope> TcpChannel::peek() {
  const bool is_new = !head_;
  if (is_new && !(head_ = peek_head())) return std::nullopt;
  const auto envelope = std::bit_cast<Envelope>(head_->label);
  if (!envelope.is_sound(head_->total)) in_->raise_disconnect(EPROTO);
  if (envelope.kind == Envelope::Kind::Data) return envelope;
  if (is_new) {
    held_.resize(head_->total);
    in_->receive(*head_, held_.data());
  }
  return in_->pull() ? std::optional(envelope) : std::nullopt;
}

bool TcpChannel::read(const Envelope& envelope, std::byte* payload) {
  if (envelope.kind == Envelope::Kind::Data) {
    if (!in_->is_receiving()) in_->receive(*head_, payload);
    if (!in_->pull()) return false;
  } else {
    copy_bytes(payload, held_.data(), held_.size());
  }
  head_.reset();
  return true;
}

void TcpChannel::announce_end() {
  if (!out_) return;
  Group& group = endpoint_.group();
  const End end{out_->messages_sent(), out_ == &ours_};
  group.messenger().set(key_of_end(group.rank()), to_wire(end), peer_);
}

bool TcpChannel::has_delivered_all() {
  const std::string told = endpoint_.group().messenger().get(key_of_end(peer_), false).value_or("");
  std::string_view bytes = told;
  const End end = take<End>(bytes).value_or(End{});
  const StripedChannel& in = end.sender_connected ? theirs_ : ours_;
  return in.messages_received() == end.packets || in.has_ended();
}

std::string TcpChannel::key_of_end(int sender) const {
  return backend_info(endpoint_.backend()).name + "/end/" + std::to_string(sender);
}

void TcpChannel::watch(Poller& poller, bool reading) {
  if (out_) out_->watch_sending(poller);
  if (reading && in_ != &ours_) theirs_.watch_receiving(poller);
  if (reading && in_ != &theirs_ && ours_.is_open()) ours_.watch_receiving(poller);
}

}  // namespace mixcomm
