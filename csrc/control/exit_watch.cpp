#include "control/exit_watch.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <future>

#include "control/wire.h"

namespace mixcomm {
namespace {

// Linux 5.9 has these, on all architectures, but the headers that we build with may not.
constexpr long kPidfdOpen = 434, kCloseRange = 436;
constexpr unsigned kCloseRangeUnshare = 1U << 1;
// A rank that has called exec counts as dead, but its process goes on.
constexpr Seconds kLongestDeath{5};

// Gives this thread a descriptor table with nothing but `fd` in it.
bool keep_only(unsigned fd) {
  if (syscall(kCloseRange, fd + 1, ~0U, kCloseRangeUnshare) != 0) return false;
  return fd == 0 || syscall(kCloseRange, 0U, fd - 1, 0U) == 0;
}

// The process's own pipe. Without one, its peers have to wait for its sockets.
struct ExitPipe {
  void open() {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0) return;
    Descriptor reader(ends[0]), writer(ends[1]);
    const auto is_held = std::make_shared<std::promise<bool>>();
    std::future<bool> answer = is_held->get_future();
    start_background_thread("mixcomm-exit", [is_held, fd = writer.get()] {
      const bool has_own_table = keep_only(fd);
      is_held->set_value(has_own_table);
      while (has_own_table) pause();
    });
    if (answer.get()) read_end = std::move(reader);
  }

  std::once_flag opened;
  Descriptor read_end;
};

const Descriptor& own_pipe() {
  ExitPipe& pipe = per_process<ExitPipe>();
  std::call_once(pipe.opened, &ExitPipe::open, &pipe);
  return pipe.read_end;
}

}  // namespace

bool ExitWatch::Dying::is_over(Seconds limit) const {
  pollfd watched{pidfd.get(), POLLIN, 0};
  return poll(&watched, 1, milliseconds(deadline.left(limit))) > 0 || deadline.passed();
}

void ExitWatch::choose_peer() {
  own_pipe();
  const std::vector<int> peers = mesh_.local_peers();
  const auto next = std::ranges::upper_bound(peers, mesh_.rank());
  const int peer = peers.empty() ? -1 : next == peers.end() ? peers.front() : *next;
  if (peer == std::exchange(peer_, peer)) return;
  pipe_ = {};
  if (peer >= 0) mesh_.send(peer, kGroup, {Frame::Type::Question, {}});
}

void ExitWatch::on_poll(short events) {
  if (events) pipe_ = {};
  if (!(events & POLLHUP)) return;
  for (int peer : mesh_.local_peers()) {
    if (peer != peer_) mesh_.send(peer, kGroup, {Frame::Type::Failure, to_wire(peer_)});
  }
  mesh_.end_local_link(peer_);
}

void ExitWatch::announce_leaving() {
  is_leaving_ = true;
  for (int peer : mesh_.local_peers()) mesh_.send(peer, kGroup, {Frame::Type::Left, {}});
}

void ExitWatch::note_end(int peer) {
  if (is_leaving_ || !settled_peers_.insert(peer).second) return;
  const pid_t process = mesh_.locations().pid(peer);
  if (process == 0 || process == getpid()) return;  // Ranks may be threads.
  Descriptor pidfd(static_cast<int>(syscall(kPidfdOpen, process, 0U)));
  if (pidfd) dying_.push_back({std::move(pidfd), Deadline(kLongestDeath)});
}

void ExitWatch::await_deaths() {
  for (const Dying& process : dying_) {
    while (!process.is_over(ControlMesh::kTick)) continue;
  }
}

void ExitWatch::on_tick(Seconds) {
  std::erase_if(dying_, [](const Dying& process) { return process.is_over({}); });
}

void ExitWatch::on_frame(int peer, Frame frame) {
  std::string_view payload = frame.payload;
  if (frame.type == Frame::Type::Question) {
    Descriptor copy(fcntl(own_pipe().get(), F_DUPFD_CLOEXEC, 0));
    if (copy) mesh_.send(peer, kGroup, {Frame::Type::Answer, {}, std::move(copy)});
  } else if (frame.type == Frame::Type::Answer) {
    if (peer == peer_) pipe_ = std::move(frame.attachment);
  } else if (frame.type == Frame::Type::Left) {
    settled_peers_.insert(peer);
  } else if (const std::optional<int> dead = take<int>(payload)) {
    mesh_.end_local_link(*dead);
  }
}

}  // namespace mixcomm
