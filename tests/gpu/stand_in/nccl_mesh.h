// Moves bytes between the ranks of a communicator, over Unix sockets.
#pragma once

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdio>
#include <set>
#include <string>
#include <vector>

namespace stand_in {

// Kernels use the first two. The host uses the others, to connect and to split.
enum Channel { kCollectives, kMessages, kBootstrap, kSenderReady, kReceiverReady, kChannels };

struct Transfer {
  Channel channel;
  bool is_send;
  int peer;
  char* data;
  size_t left;
};

// A socket for each peer, channel and direction.
class Mesh {
 public:
  Mesh(std::string name, int rank, int size, size_t gpu)
      : name(std::move(name)), rank(rank), size(size), gpu_(gpu), incoming_(size * kChannels, -1) {
    const sockaddr_un address = address_of(rank);
    if (bind(listener_, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
        listen(listener_, size * kChannels) != 0) {
      std::perror("The stand-in for NCCL cannot listen");
      std::abort();
    }
  }

  ~Mesh() {
    close(listener_);
    for (int fd : outgoing_) close(fd);
    for (int fd : incoming_) close(fd);
  }

  // Does what can be done without waiting for a peer to arrive, and says whether that was all.
  bool connect_some() {
    while (outgoing_.size() < incoming_.size()) {
      const int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
      const sockaddr_un address = address_of(outgoing_.size() / kChannels);
      if (connect(fd, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0) {
        close(fd);
        return false;
      }
      const Hello hello{size_t(rank), outgoing_.size() % kChannels, gpu_};
      send(fd, &hello, sizeof hello, MSG_NOSIGNAL);
      outgoing_.push_back(fd);
    }
    for (int fd; (fd = accept4(listener_, nullptr, nullptr, SOCK_CLOEXEC)) >= 0;) {
      Hello hello;
      if (recv(fd, &hello, sizeof hello, MSG_WAITALL) != sizeof hello) continue;
      incoming_[hello.rank * kChannels + hello.channel] = fd;
      shares_its_gpu |= hello.gpu == gpu_ && hello.rank != size_t(rank);
    }
    return std::ranges::count(incoming_, -1) == 0;
  }

  // Moves what it can, and says whether that was all. If not, it waits up to `patience_ms` for
  // more.
  bool exchange_some(std::vector<Transfer>& transfers, int patience_ms = 0) {
    std::vector<pollfd> waiting;
    std::set<int> busy;  // Transfers on one socket go in order.
    for (auto& [channel, is_send, peer, data, left] : transfers) {
      const int fd = (is_send ? outgoing_ : incoming_)[peer * kChannels + channel];
      if (left == 0 || busy.contains(fd)) continue;
      const ssize_t moved = is_send ? send(fd, data, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                                    : recv(fd, data, left, MSG_DONTWAIT);
      if (moved > 0) data += moved, left -= moved;
      if (left == 0) continue;
      busy.insert(fd);
      if (moved > 0 || (moved < 0 && errno == EAGAIN)) {
        waiting.push_back({fd, short(is_send ? POLLOUT : POLLIN), 0});
      }
    }
    if (!busy.empty()) poll(waiting.data(), waiting.size(), patience_ms);
    return busy.empty();
  }

  // Where a peer is gone, this waits until the mesh is aborted.
  void exchange(std::vector<Transfer> transfers) {
    while (!is_aborted && !exchange_some(transfers, 10));
  }

  // Sends `bytes` at `x + peer * step` to each peer, and returns what each sent here.
  std::vector<char> collect(const void* x, size_t bytes, size_t step,
                            Channel channel = kCollectives) {
    std::vector<char> all(bytes * size);
    std::vector<Transfer> transfers;
    for (int peer = 0; peer < size; ++peer) {
      transfers.push_back({channel, true, peer, (char*)x + peer * step, bytes});
      transfers.push_back({channel, false, peer, all.data() + peer * bytes, bytes});
    }
    exchange(std::move(transfers));
    return all;
  }

  const std::string name;
  const int rank, size;
  std::atomic<bool> is_aborted = false;
  bool shares_its_gpu = false;

 private:
  struct Hello {
    size_t rank, channel, gpu;
  };

  sockaddr_un address_of(int whose) const {
    sockaddr_un address{AF_UNIX, {}};
    std::snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "nccl-stand-in-%zx-%d",
                  std::hash<std::string>()(name), whose);
    return address;
  }

  const size_t gpu_;
  const int listener_ = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  std::vector<int> outgoing_, incoming_;
};

}  // namespace stand_in
