#include "control/broken_links.h"

#include <fcntl.h>

namespace mixcomm {
namespace {

// An error may end this process, so the peer first gets time to find it alive. A backend whose own
// connection broke waits half a second for an explanation, so this must be shorter.
constexpr Seconds kPeersTurn{0.3};
// Allows for one lost SYN, which Linux repeats after a second.
constexpr Seconds kLongestProbe{1.5};
// A dying process may close its listener only after a probe has connected. The next is refused.
constexpr int kMostTries = 3;
// So that a flood of callers cannot keep the control thread from its other work.
constexpr int kMostAnswersPerTick = 128;

}  // namespace

void BrokenLinks::add_listener(Descriptor socket) {
  fcntl(socket.get(), F_SETFL, O_NONBLOCK);
  listeners_.push_back(std::move(socket));
}

void BrokenLinks::examine(int peer, const ProbeRoute& route, LinkEnd if_dead) {
  broken_.emplace(peer, Broken{route, if_dead});
}

void BrokenLinks::add_sockets(std::vector<pollfd>& watched) const {
  for (const auto& [peer, link] : broken_) watched.push_back(link.probe.watched());
}

std::optional<LinkEnd> BrokenLinks::Broken::advance() {
  while (probe.advance() == NetworkProbe::State::Failed && tries++ < kMostTries) {
    probe = NetworkProbe(route, NetworkProbe::Test::Process);
  }
  if (probe.state() == NetworkProbe::State::Refused) return if_dead;
  if (probe.is_over() && !std::exchange(was_over, true)) since = Clock::now();
  if (Clock::now() - since < (was_over ? kPeersTurn : kLongestProbe)) return std::nullopt;
  return probe.state() == NetworkProbe::State::Passed ? LinkEnd::Cut : LinkEnd::Lost;
}

void BrokenLinks::on_tick(Seconds) {
  for (const Descriptor& listener : listeners_) answer_probes(listener);
  for (auto link = broken_.begin(); link != broken_.end();) {
    const std::optional<LinkEnd> end = link->second.advance();
    if (end) mesh_.report_end(link->first, *end);
    link = end ? broken_.erase(link) : std::next(link);
  }
}

// A firewall may have reset only the caller's end of a link. Ours finds out when it sends.
void BrokenLinks::answer_probes(const Descriptor& listener) {
  for (int i = 0; i < kMostAnswersPerTick; ++i) {
    sockaddr_storage caller{};
    socklen_t length = sizeof caller;
    auto* address = reinterpret_cast<sockaddr*>(&caller);
    if (!Descriptor(accept4(listener.get(), address, &length, SOCK_CLOEXEC))) return;
    for (int peer : mesh_.locations().peers_at(caller)) {
      if (!mesh_.is_backed_up(peer)) mesh_.send(peer, kGroup, {Frame::Type::Question, {}});
    }
  }
}

}  // namespace mixcomm
