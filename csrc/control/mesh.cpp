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
// Most failures that find no listener are for groups that have closed.
constexpr size_t kMostEarlyFailures = 256;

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

int milliseconds(Seconds seconds) { return static_cast<int>(seconds.count() * 1000); }

bool would_block() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

class ControlMesh::Thread {
 public:
  static Thread& instance() { return per_process<Thread>(); }

  // The mutex is held.
  void add(ControlMesh& mesh) {
    if (!started_) {
      if (!wakeup_) wakeup_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
      if (!wakeup_) throw_errno("creating an eventfd");
      start_background_thread("mixcomm-control", [this] { serve(); });
      started_ = true;
    }
    if (std::ranges::count(meshes, &mesh)) return;
    meshes.push_back(&mesh);
    ++version_;
    wake();
  }

  void remove(ControlMesh& mesh) {
    std::lock_guard lock(mutex);
    std::erase(meshes, &mesh);
    ++version_;
    wake();
  }

  void wake() { eventfd_write(wakeup_.get(), 1); }

  std::mutex mutex;
  std::vector<ControlMesh*> meshes;

 private:
  [[noreturn]] void serve() {
    std::vector<pollfd> watched;
    auto last_tick = Clock::now();
    for (std::unique_lock lock(mutex);;) {
      watched.assign({{wakeup_.get(), POLLIN, 0}});
      for (ControlMesh* mesh : meshes) mesh->add_sockets(watched);
      const uint64_t version = version_;
      const int limit = meshes.empty() ? -1 : milliseconds(kTick);
      lock.unlock();
      poll(watched.data(), watched.size(), limit);
      eventfd_t ignored;
      if (watched[0].revents) eventfd_read(wakeup_.get(), &ignored);
      lock.lock();
      if (version != version_) continue;

      const auto now = Clock::now();
      const Seconds elapsed = std::min<Seconds>(now - std::exchange(last_tick, now), kLongestTick);
      for (const pollfd* own = watched.data() + 1; ControlMesh* mesh : meshes) {
        mesh->serve_sockets(std::exchange(own, own + mesh->peers_.size()));
        for (auto [group, listener] : mesh->listeners_) listener->on_tick(elapsed);
      }
    }
  }

  Descriptor wakeup_;
  uint64_t version_ = 0;  // of `meshes`
  bool started_ = false;
};

ControlMesh::ControlMesh(const std::vector<int>& sockets) : peers_(sockets.size()) {
  for (size_t peer = 0; peer < sockets.size(); ++peer) {
    peers_[peer].socket = Descriptor(sockets[peer]);
  }
  clock_sync_ = std::make_unique<ClockSync>(*this, sockets[0] < 0, sockets.size());
  listeners_[ClockSync::kGroup] = clock_sync_.get();
}

ControlMesh::~ControlMesh() {
  Thread::instance().remove(*this);
  shut_down();
}

void ControlMesh::attach(uint64_t group, Listener& listener) {
  Thread& thread = Thread::instance();
  std::lock_guard lock(thread.mutex);
  thread.add(*this);
  listeners_[group] = &listener;
  for (const EarlyFailure& early : early_failures_) {
    if (early.group == group) listener.on_frame(early.peer, {Frame::Type::Failure, early.payload});
  }
  for (int peer : disconnected_) listener.on_disconnect(peer);
}

void ControlMesh::detach(uint64_t group) {
  std::lock_guard lock(Thread::instance().mutex);
  listeners_.erase(group);
}

void ControlMesh::send(int peer, uint64_t group, Frame frame) {
  if (frame.payload.size() > kMaxPayload) throw std::length_error("a control message is too long");
  const Header header{group, static_cast<uint32_t>(frame.payload.size()), frame.type,
                      static_cast<bool>(frame.attachment)};
  std::lock_guard lock(peers_mutex_);
  Peer& remote = peers_[peer];
  if (!remote.socket) return;
  remote.outbox.push_back({to_wire(header) + frame.payload, std::move(frame.attachment)});
  flush(remote);
  if (!remote.outbox.empty()) tick_now();
}

void ControlMesh::tick_now() { Thread::instance().wake(); }

bool ControlMesh::anyone_waits() const {
  return std::ranges::any_of(listeners_, [](auto entry) { return entry.second->is_waiting(); });
}

void ControlMesh::fail_all(const Failure& failure) {
  for (auto [group, listener] : listeners_) listener->fail(failure);
}

void ControlMesh::relay_probe(pthread_t blocked, uint64_t token) {
  for (ControlMesh* mesh : Thread::instance().meshes) {
    for (auto [group, listener] : mesh->listeners_) listener->relay_probe(blocked, token);
  }
}

// An entry for each rank.
void ControlMesh::add_sockets(std::vector<pollfd>& watched) {
  std::lock_guard lock(peers_mutex_);
  for (const Peer& peer : peers_) {
    const short events = peer.outbox.empty() ? POLLIN : POLLIN | POLLOUT;
    watched.push_back({peer.socket.get(), events, 0});
  }
}

void ControlMesh::serve_sockets(const pollfd* watched) {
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

void ControlMesh::flush(Peer& remote) {
  while (!remote.outbox.empty()) {
    Outgoing& next = remote.outbox.front();
    SocketMessage message(next.bytes.data(), next.bytes.size());
    if (const int fd = next.attachment.get(); fd >= 0) {
      message.make_room_for_descriptor();
      cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
      rights->cmsg_len = CMSG_LEN(sizeof fd);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    const ssize_t sent = sendmsg(remote.socket.get(), &message.header, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) {
      // The reading side reports a broken socket, once it has read any close message.
      if (!would_block()) remote.outbox.clear();
      return;
    }
    next.attachment = {};
    next.bytes.erase(0, sent);
    if (next.bytes.empty()) remote.outbox.pop_front();
  }
}

// False at the end of the stream.
bool ControlMesh::receive(Peer& remote) {
  char chunk[1 << 14];
  SocketMessage message(chunk, sizeof chunk);
  message.make_room_for_descriptor();
  const ssize_t got =
      recvmsg(remote.socket.get(), &message.header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (got <= 0) return got < 0 && would_block();
  remote.inbox.append(chunk, got);
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len >= CMSG_LEN(sizeof(int))) {
    int fd;
    std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    remote.attachments.emplace_back(fd);
  }
  return true;
}

// False if the peer does not speak the protocol.
bool ControlMesh::deliver(int peer) {
  Peer& remote = peers_[peer];
  std::string_view unread = remote.inbox;
  for (std::string_view rest = unread; auto header = take<Header>(rest); rest = unread) {
    if (header->length > kMaxPayload || header->type > Frame::Type::Left) return false;
    if (rest.size() < header->length) break;
    Frame frame{header->type, std::string(rest.substr(0, header->length))};
    unread = rest.substr(header->length);
    // The kernel drops an attachment when this process has no descriptor to spare.
    if (header->has_attachment && !remote.attachments.empty()) {
      frame.attachment = std::move(remote.attachments.front());
      remote.attachments.pop_front();
    }
    if (auto found = listeners_.find(header->group); found != listeners_.end()) {
      found->second->on_frame(peer, std::move(frame));
    } else if (frame.type == Frame::Type::Failure) {
      // A peer may fail in a split before this rank has made the new group.
      if (early_failures_.size() == kMostEarlyFailures) early_failures_.pop_front();
      early_failures_.push_back({header->group, peer, std::move(frame.payload)});
    }
  }
  remote.inbox.erase(0, remote.inbox.size() - unread.size());
  return true;
}

void ControlMesh::disconnect(int peer) {
  {
    std::lock_guard lock(peers_mutex_);
    peers_[peer] = {};
  }
  disconnected_.push_back(peer);
  for (auto [group, listener] : listeners_) listener->on_disconnect(peer);
}

// Closing a TCP socket with unread data resets it, which could discard our close message. So we
// only stop writing, and let each peer close first.
void ControlMesh::shut_down() {
  const auto deadline = Clock::now() + kLinger;
  const auto connected = [](const Peer& remote) { return static_cast<bool>(remote.socket); };
  while (std::ranges::any_of(peers_, connected) && Clock::now() < deadline) {
    for (const Peer& remote : peers_) {
      if (remote.socket && remote.outbox.empty()) shutdown(remote.socket.get(), SHUT_WR);
    }
    std::vector<pollfd> watched;
    add_sockets(watched);
    poll(watched.data(), watched.size(), milliseconds(kTick));
    serve_sockets(watched.data());
  }
}

}  // namespace mixcomm
