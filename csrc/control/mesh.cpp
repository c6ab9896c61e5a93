#include "control/mesh.h"

#include <linux/sockios.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <stdexcept>

#include "control/broken_links.h"
#include "control/clock_sync.h"
#include "control/exit_watch.h"
#include "control/heartbeat.h"
#include "control/survey.h"
#include "control/wire.h"

namespace mixcomm {
namespace {

// Keeps a job that was suspended as a whole from timing out when it resumes.
constexpr Seconds kLongestTick{1};
// How long our last frames may take to reach a peer that does not read them.
constexpr Seconds kLinger{1};
// Most failures that find no listener are for groups that have closed.
constexpr size_t kMostEarlyFailures = 256;
// A fraction of the smallest socket buffer, which must keep room for a vote.
constexpr int kMostUnreadBytes = 8 << 10;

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

bool is_unix_socket(int socket) {
  int family = 0;
  socklen_t length = sizeof family;
  getsockopt(socket, SOL_SOCKET, SO_DOMAIN, &family, &length);
  return family == AF_UNIX;
}

int last_without_socket(const std::vector<int>& sockets) {
  return static_cast<int>(sockets.rend() - std::find(sockets.rbegin(), sockets.rend(), -1)) - 1;
}

}  // namespace

class ControlMesh::Thread {
 public:
  static Thread& instance() { return per_process<Thread>(); }

  // The mutex is held.
  void add(ControlMesh& mesh) {
    if (!started_) {
      if (!wakeup_) wakeup_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
      if (!wakeup_) throw_errno("creating an eventfd");
      start_background_thread(kThreadName, [this] { serve(); });
      started_ = true;
    }
    if (std::ranges::count(meshes, &mesh)) return;
    meshes.push_back(&mesh);
    note_change();
  }

  void remove(ControlMesh& mesh) {
    std::lock_guard lock(mutex);
    std::erase(meshes, &mesh);
    note_change();
  }

  // The mutex is held.
  void note_change() {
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
      // These only bring the next tick forward.
      for (ControlMesh* mesh : meshes) {
        mesh->broken_links_->add_sockets(watched);
        mesh->survey_->add_sockets(watched);
      }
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
        own = mesh->serve_sockets(own);
        for (auto [group, listener] : mesh->listeners_) listener->on_tick(elapsed);
      }
    }
  }

  Descriptor wakeup_;
  uint64_t version_ = 0;  // of `meshes` and their sockets
  bool started_ = false;
};

ControlMesh::Peer::Peer(int fd) : socket(fd), is_local(is_unix_socket(fd)) {}

ControlMesh::ControlMesh(const std::vector<int>& sockets)
    : rank_(last_without_socket(sockets)), peers_(sockets.size()) {
  for (int peer = 0; peer < size(); ++peer) {
    peers_[peer] = Peer(sockets[peer]);
    if (sockets[peer] >= 0) locations_.note_link(peer, sockets[peer]);
  }
  clock_sync_ = std::make_unique<ClockSync>(*this, sockets.size());
  heartbeat_ = std::make_unique<Heartbeat>(*this);
  exit_watch_ = std::make_unique<ExitWatch>(*this);
  broken_links_ = std::make_unique<BrokenLinks>(*this);
  survey_ = std::make_unique<Survey>(*this);
  listeners_ = {{ClockSync::kGroup, clock_sync_.get()},
                {Heartbeat::kGroup, heartbeat_.get()},
                {ExitWatch::kGroup, exit_watch_.get()},
                {BrokenLinks::kGroup, broken_links_.get()},
                {Survey::kGroup, survey_.get()}};
}

ControlMesh::~ControlMesh() {
  Thread::instance().remove(*this);
  exit_watch_->announce_leaving();
  shut_down();
  exit_watch_->await_deaths();
}

void ControlMesh::add_peer(int peer, int socket) {
  Peer remote(socket);
  locations_.note_link(peer, socket);
  std::lock_guard serving(Thread::instance().mutex);
  std::unique_lock lock(peers_mutex_);
  if (peer >= std::ssize(peers_)) peers_.resize(peer + 1);
  peers_[peer] = std::move(remote);
  lock.unlock();
  exit_watch_->choose_peer();
  Thread::instance().note_change();
}

void ControlMesh::hold_listener(int socket) {
  std::lock_guard serving(Thread::instance().mutex);
  broken_links_->add_listener(Descriptor(socket));
}

int ControlMesh::lowest_rank() {
  std::lock_guard lock(peers_mutex_);
  int rank = 0;
  while (rank < rank_ && !peers_[rank].socket) ++rank;
  return rank;
}

std::vector<int> ControlMesh::local_peers() {
  std::lock_guard lock(peers_mutex_);
  std::vector<int> found;
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (peers_[peer].is_local) found.push_back(peer);
  }
  return found;
}

void ControlMesh::end_local_link(int peer) {
  std::lock_guard lock(peers_mutex_);
  if (peer < 0 || peer >= std::ssize(peers_) || !peers_[peer].is_local) return;
  shutdown(peers_[peer].socket.get(), SHUT_RD);
}

void ControlMesh::note_death(int peer) {
  std::lock_guard serving(Thread::instance().mutex);
  exit_watch_->note_end(peer);
}

void ControlMesh::report_end(int peer, LinkEnd end) {
  disconnected_.emplace_back(peer, end);
  for (auto [group, listener] : listeners_) listener->on_disconnect(peer, end);
}

Condition ControlMesh::condition_of_silent(int peer) {
  if (const pid_t process = locations_.pid(peer)) return condition_of(process);
  std::lock_guard lock(peers_mutex_);
  const bool is_linked = peer < size() && peers_[peer].socket;
  return is_linked && !is_retransmitting(peers_[peer].socket) ? Condition::Silent
                                                              : Condition::Unreachable;
}

void ControlMesh::attach(uint64_t group, Listener& listener) {
  Thread& thread = Thread::instance();
  std::lock_guard lock(thread.mutex);
  thread.add(*this);
  exit_watch_->choose_peer();
  listeners_[group] = &listener;
  for (EarlyFrame& early : early_frames_) {
    if (early.group == group) listener.on_frame(early.peer, std::move(early.frame));
  }
  std::erase_if(early_frames_, [&](const EarlyFrame& early) { return early.group == group; });
  for (auto [peer, end] : disconnected_) listener.on_disconnect(peer, end);
}

void ControlMesh::detach(uint64_t group) {
  std::lock_guard lock(Thread::instance().mutex);
  listeners_.erase(group);
}

bool ControlMesh::send(int peer, uint64_t group, Frame frame) {
  if (frame.payload.size() > kMaxPayload) throw std::length_error("a control message is too long");
  const Header header{group, static_cast<uint32_t>(frame.payload.size()), frame.type,
                      static_cast<bool>(frame.attachment)};
  std::lock_guard lock(peers_mutex_);
  if (peer >= std::ssize(peers_) || !peers_[peer].socket) return false;
  Peer& remote = peers_[peer];
  remote.outbox.push_back({to_wire(header) + frame.payload, std::move(frame.attachment)});
  flush(remote);
  if (!remote.outbox.empty()) tick_now();
  return true;
}

bool ControlMesh::is_backed_up(int peer) {
  std::lock_guard lock(peers_mutex_);
  int unread = 0;
  if (peer < std::ssize(peers_)) ioctl(peers_[peer].socket.get(), SIOCOUTQ, &unread);
  return unread > kMostUnreadBytes;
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

// An entry for the exit watch, and one for each rank.
void ControlMesh::add_sockets(std::vector<pollfd>& watched) {
  watched.push_back(exit_watch_->watched());
  std::lock_guard lock(peers_mutex_);
  for (const Peer& peer : peers_) {
    const short events = peer.outbox.empty() ? POLLIN : POLLIN | POLLOUT;
    watched.push_back({peer.socket.get(), events, 0});
  }
}

// Returns the end of this mesh's entries.
const pollfd* ControlMesh::serve_sockets(const pollfd* watched) {
  exit_watch_->on_poll(watched++->revents);
  for (int peer = 0; peer < std::ssize(peers_); ++peer) {
    if (watched[peer].revents & POLLOUT) {
      std::lock_guard lock(peers_mutex_);
      flush(peers_[peer]);
    }
    if (watched[peer].revents & ~POLLOUT) {
      if (!receive(peers_[peer]) || !deliver(peer)) disconnect(peer);
    }
  }
  return watched + peers_.size();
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
      if (would_block()) return;
      // The reading side reports a broken socket, once it has read any close message.
      if (errno != EPIPE) remote.error = errno;
      return remote.outbox.clear();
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
  if (got < 0 && would_block()) return true;
  if (const int error = got < 0 ? errno : 0; got <= 0) {
    std::lock_guard lock(peers_mutex_);
    if (error && error != EPIPE) remote.error = error;
    return false;
  }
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
    } else {
      hold(header->group, peer, std::move(frame));
    }
  }
  remote.inbox.erase(0, remote.inbox.size() - unread.size());
  return true;
}

// A peer may fail in a split, or go on after a shrink, before this rank has made the new group.
void ControlMesh::hold(uint64_t group, int peer, Frame frame) {
  if (frame.type != Frame::Type::Failure && !is_successor(group)) return;
  if (early_frames_.size() >= kMostEarlyFailures) {
    const auto oldest = std::ranges::find_if(
        early_frames_, [&](const EarlyFrame& early) { return !is_successor(early.group); });
    if (oldest != early_frames_.end()) early_frames_.erase(oldest);
  }
  early_frames_.push_back({group, peer, std::move(frame)});
}

void ControlMesh::disconnect(int peer) {
  std::unique_lock lock(peers_mutex_);
  const Peer lost = std::exchange(peers_[peer], Peer());
  lock.unlock();
  exit_watch_->note_end(peer);
  if (lost.is_local || !lost.error) return report_end(peer, LinkEnd::Closed);
  const std::optional<ProbeRoute> route = locations_.route(peer);
  if (!route) return report_end(peer, LinkEnd::Gone);
  const bool has_heard_all = lost.error == ECONNRESET && !heartbeat_->is_out_of_touch(peer);
  broken_links_->examine(peer, *route, has_heard_all ? LinkEnd::Closed : LinkEnd::Gone);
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
