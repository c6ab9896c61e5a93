#include "control/messenger.h"

#include "control/group.h"
#include "control/wire.h"

namespace mixcomm {

Messenger::Messenger(Group& group) : group_(group) {}

void Messenger::send(int to, Message message) {
  group_.channel().send(to, {Frame::Type::Message, to_wire(group_.history().last()) + message.bytes,
                             std::move(message.attachment)});
}

Messenger::Message Messenger::receive(int from) {
  std::optional<Frame> frame;
  const auto arrived = [&] {
    std::lock_guard lock(mutex_);
    if (std::deque<Frame>& inbox = inboxes_[from]; !frame && !inbox.empty()) {
      frame = std::move(inbox.front());
      inbox.pop_front();
    }
    return frame.has_value();
  };
  if (!group_.failure().await(arrived)) group_.raise();
  std::string_view bytes = frame->payload;
  const Signature mine = group_.history().last();
  const Signature theirs = take<Signature>(bytes).value_or(Signature{});
  if (theirs != mine) group_.raise_mismatch(mine, theirs);
  return {std::string(bytes), std::move(frame->attachment)};
}

void Messenger::set(const std::string& key, const std::string& value, std::optional<int> to) {
  const std::string entry = to_wire(key.size()) + key + value;
  to ? group_.channel().send(*to, {Frame::Type::KeyValue, entry})
     : group_.channel().send_to_peers(Frame::Type::KeyValue, entry);
  on_frame(group_.rank(), {Frame::Type::KeyValue, entry});
}

std::optional<std::string> Messenger::get(const std::string& key, bool wait) {
  std::optional<std::string> value;
  const auto found = [&] {
    std::lock_guard lock(mutex_);
    if (const auto entry = entries_.find(key); entry != entries_.end()) value = entry->second;
    return value.has_value();
  };
  if (!found() && wait && !group_.failure().await(found)) group_.raise();
  return value;
}

void Messenger::on_frame(int from, Frame frame) {
  std::string_view payload = frame.payload;
  std::lock_guard lock(mutex_);
  if (frame.type == Frame::Type::Message) {
    inboxes_[from].push_back(std::move(frame));
  } else if (const auto length = take<size_t>(payload); length && *length <= payload.size()) {
    entries_[std::string(payload.substr(0, *length))] = payload.substr(*length);
  }
  group_.failure().notify();
}

}  // namespace mixcomm
