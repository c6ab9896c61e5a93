#include "control/mesh.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "control/clock_sync.h"
#include "control/wire.h"

namespace mixcomm {
namespace {

constexpr Seconds kTick{0.1};
// Keeps a job that was suspended as a whole from timing out when it resumes.
constexpr Seconds kLongestTick{1};
// How long our last frames may take to reach a peer that does not read them.
constexpr Seconds kLinger{1};

struct Header {
  uint64_t group;
  uint32_t length;
  Frame::Type type;
  uint8_t has_attachment;
  uint16_t padding = 0;
};

// One read or write on a socket, with room for one file descriptor.
struct SocketMessage {
  SocketMessage(char* data, size_t length) : chunk{data, length} {
    header.msg_iov = &chunk;
    header.msg_iovlen = 1;
  }
  void make_room_for_descriptor() {
    header.msg_control = control;
    header.msg_controllen = sizeof control;
  }

  iovec chunk;
  msghdr header{};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))]{};
};

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

ControlMesh::ControlMesh(const std::vector<int>& sockets) : peers_(sockets.size()) {
  for (size_t peer = 0; peer < sockets.size(); ++peer) {
    peers_[peer].socket = Descriptor(sockets[peer]);
  }
  clock_sync_ = std::make_unique<ClockSync>(*this, sockets[0] < 0, sockets.size());
  listeners_[ClockSync::kGroup] = clock_sync_.get();
}

ControlMesh::~ControlMesh() {
  stopping_ = true;
  hurry();
  if (thread_.joinable()) thread_.join();
}

void ControlMesh::attach(uint64_t group, Listener& listener) {
  std::lock_guard lock(listeners_mutex_);
  if (!thread_.joinable()) {
    wakeup_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!wakeup_) throw_errno("creating an eventfd");
    thread_ = start_background_thread("mixcomm-control", [this] { serve(); });
  }
  listeners_[group] = &listener;
  for (int peer : disconnected_) listener.on_disconnect(peer);
}

void ControlMesh::detach(uint64_t group) {
  std::lock_guard lock(listeners_mutex_);
  listeners_.erase(group);
}

void ControlMesh::send(int peer, uint64_t group, Frame frame) {
  if (frame.payload.size() > kMaxPayload) throw std::length_error("a control message is too long");
  const Header header{group, static_cast<uint32_t>(frame.payload.size()), frame.type,
                      static_cast<bool>(frame.attachment)};
  std::lock_guard lock(peers_mutex_);
  Peer& to = peers_[peer];
  if (!to.socket) return;
  to.outbox.push_back({to_wire(header) + frame.payload, std::move(frame.attachment)});
  flush(to);
  if (!to.outbox.empty()) hurry();
}

void ControlMesh::hurry() { eventfd_write(wakeup_.get(), 1); }

bool ControlMesh::anyone_waits() const {
  return std::ranges::any_of(listeners_, [](auto entry) { return entry.second->is_waiting(); });
}

void ControlMesh::fail_all(const Failure& failure) {
  for (auto [group, listener] : listeners_) listener->fail(failure);
}

void ControlMesh::serve() {
  auto last_tick = Clock::now();
  while (!stopping_) {
    poll_peers(kTick);
    const auto now = Clock::now();
    const Seconds elapsed = std::min<Seconds>(now - std::exchange(last_tick, now), kLongestTick);
    std::lock_guard lock(listeners_mutex_);
    for (auto [group, listener] : listeners_) listener->on_tick(elapsed);
  }
  shut_down();
}

void ControlMesh::poll_peers(Seconds limit) {
  std::vector<pollfd> watched;
  {
    std::lock_guard lock(peers_mutex_);
    for (const Peer& to : peers_) {
      const short events = to.outbox.empty() ? POLLIN : POLLIN | POLLOUT;
      watched.push_back({to.socket.get(), events, 0});
    }
  }
  watched.push_back({wakeup_.get(), POLLIN, 0});
  if (poll(watched.data(), watched.size(), static_cast<int>(limit.count() * 1000)) <= 0) return;

  eventfd_t ignored;
  if (watched.back().revents) eventfd_read(wakeup_.get(), &ignored);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (watched[peer].revents & POLLOUT) {
      std::lock_guard lock(peers_mutex_);
      flush(peers_[peer]);
    }
    if (watched[peer].revents & ~POLLOUT) {
      if (!receive(peers_[peer]) || !deliver(peer)) disconnect(peer);
    }
  }
}

void ControlMesh::flush(Peer& to) {
  while (!to.outbox.empty()) {
    Outgoing& next = to.outbox.front();
    SocketMessage message(next.bytes.data(), next.bytes.size());
    if (const int fd = next.attachment.get(); fd >= 0) {
      message.make_room_for_descriptor();
      cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
      rights->cmsg_len = CMSG_LEN(sizeof fd);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    const ssize_t sent = sendmsg(to.socket.get(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) {
      // The reading side judges a broken socket, once it has read the peer's last words.
      if (!would_block()) to.outbox.clear();
      return;
    }
    next.attachment = {};
    next.bytes.erase(0, sent);
    if (next.bytes.empty()) to.outbox.pop_front();
  }
}

// False at the end of the stream.
bool ControlMesh::receive(Peer& to) {
  char chunk[1 << 14];
  SocketMessage message(chunk, sizeof chunk);
  message.make_room_for_descriptor();
  const ssize_t got = recvmsg(to.socket.get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got <= 0) return got < 0 && would_block();
  to.inbox.append(chunk, got);
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len >= CMSG_LEN(sizeof(int))) {
    int fd;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    to.attachments.emplace_back(fd);
  }
  return true;
}

// False if the peer does not speak the protocol.
bool ControlMesh::deliver(int peer) {
  Peer& to = peers_[peer];
  std::string_view unread = to.inbox;
  for (std::string_view rest = unread; auto header = take<Header>(rest); rest = unread) {
    if (header->length > kMaxPayload || header->type > Frame::Type::Left) return false;
    if (rest.size() < header->length) break;
    Frame frame{header->type, std::string(rest.substr(0, header->length))};
    unread = rest.substr(header->length);
    // The kernel drops an attachment when this process has no descriptor to spare.
    if (header->has_attachment && !to.attachments.empty()) {
      frame.attachment = std::move(to.attachments.front());
      to.attachments.pop_front();
    }
    std::lock_guard lock(listeners_mutex_);
    if (auto found = listeners_.find(header->group); found != listeners_.end()) {
      found->second->on_frame(peer, std::move(frame));
    }
  }
  to.inbox.erase(0, to.inbox.size() - unread.size());
  return true;
}

void ControlMesh::disconnect(int peer) {
  {
    std::lock_guard lock(peers_mutex_);
    peers_[peer] = {};
  }
  std::lock_guard lock(listeners_mutex_);
  disconnected_.push_back(peer);
  for (auto [group, listener] : listeners_) listener->on_disconnect(peer);
}

// Closing a TCP socket with unread data resets it, which could discard our close message. So we
// only stop writing, and let each peer close first.
void ControlMesh::shut_down() {
  const auto deadline = Clock::now() + kLinger;
  const auto connected = [](const Peer& to) { return static_cast<bool>(to.socket); };
  while (std::ranges::any_of(peers_, connected) && Clock::now() < deadline) {
    for (const Peer& to : peers_) {
      if (to.socket && to.outbox.empty()) shutdown(to.socket.get(), SHUT_WR);
    }
    poll_peers(kTick);
  }
}

}  // namespace mixcomm
