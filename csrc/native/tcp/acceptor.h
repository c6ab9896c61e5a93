#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <deque>
#include <vector>

#include "native/tcp/sockets.h"

namespace mixcomm {

using Token = std::array<uint8_t, 16>;

// Takes the callers of some listening sockets, and passes on those whose first bytes are a `Hello`
// with the right `token`. It never blocks, and the other callers delay nothing.
template <class Hello>
class Acceptor {
 public:
  void add(Descriptor listener) {
    tune(listener);
    // The kernel keeps silent callers to itself, for this many seconds.
    set_option(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, 30);
    listeners_.push_back(std::move(listener));
  }
  void close() {
    listeners_.clear();
    pending_.clear();
  }

  // Calls `admit(hello, socket)` for each caller that has now proved `token`.
  template <class Admit>
  void accept(const Token& token, const Admit& admit) {
    std::erase_if(pending_, [&](Caller& caller) { return read_hello(caller, token, admit); });
    for (const Descriptor& listener : listeners_) {
      // Bounded, so that a flood of callers cannot keep this thread here.
      for (size_t i = 0; i < kMostPending; ++i) {
        Caller caller{
            Descriptor(accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC))};
        if (!caller.socket) {
          if (errno != EMFILE && errno != ENFILE) break;
          if (pending_.empty()) throw_socket_error();
          pending_.pop_front();
        } else if (!read_hello(caller, token, admit)) {
          if (pending_.size() == kMostPending) pending_.pop_front();
          pending_.push_back(std::move(caller));
        }
      }
    }
  }

 private:
  // Callers that have proved nothing yet. Beyond this many, the oldest is dropped.
  static constexpr size_t kMostPending = 64;

  struct Caller {
    Descriptor socket;
    Hello hello = {};
    size_t heard = 0;
  };

  // In constant time.
  static bool same(const Token& a, const Token& b) {
    unsigned difference = 0;
    for (size_t i = 0; i < a.size(); ++i) difference |= a[i] ^ b[i];
    return difference == 0;
  }

  // Returns whether the caller has been dealt with: admitted, or found to be none of ours.
  template <class Admit>
  static bool read_hello(Caller& caller, const Token& token, const Admit& admit) {
    char* rest = reinterpret_cast<char*>(&caller.hello) + caller.heard;
    const ssize_t got = recv(caller.socket.get(), rest, sizeof(Hello) - caller.heard, 0);
    if (got <= 0) return got == 0 || !would_block();
    if ((caller.heard += got) < sizeof(Hello)) return false;
    if (same(caller.hello.token, token)) admit(caller.hello, std::move(caller.socket));
    return true;
  }

  std::vector<Descriptor> listeners_;
  std::deque<Caller> pending_;
};

}  // namespace mixcomm
