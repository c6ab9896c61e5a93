#include "control/heartbeat.h"

namespace mixcomm {
namespace {

// Shares of the limit. The last tenth is left for the survivors to agree.
constexpr double kPingAfter = 0.1, kSilentAfter = 0.9;

}  // namespace

void Heartbeat::watch(const std::vector<int>& peers, Seconds limit) {
  std::lock_guard lock(mutex_);
  for (int peer : peers) peers_.try_emplace(peer, Peer{limit});
}

std::vector<int> Heartbeat::silent(const std::vector<int>& peers) const {
  std::lock_guard lock(mutex_);
  std::vector<int> found;
  double longest = 0;
  for (int rank : peers) {
    const auto peer = peers_.find(rank);
    const double share = peer == peers_.end() ? 0 : peer->second.silence / peer->second.limit;
    if (share > kSilentAfter / 2) found.push_back(rank);
    longest = std::max(longest, share);
  }
  return longest > kSilentAfter ? found : std::vector<int>();
}

bool Heartbeat::is_out_of_touch(int peer) const {
  std::lock_guard lock(mutex_);
  const auto found = peers_.find(peer);
  return found != peers_.end() &&
         Clock::now() - found->second.last_contact > kSilentAfter * found->second.limit;
}

void Heartbeat::on_frame(int peer, Frame frame) {
  if (frame.type == Frame::Type::Question) {
    return void(mesh_.send(peer, kGroup, {Frame::Type::Answer, {}}));
  }
  std::lock_guard lock(mutex_);
  if (const auto found = peers_.find(peer); found != peers_.end() && found->second.pinged) {
    found->second.last_contact = *std::exchange(found->second.pinged, std::nullopt);
    found->second.silence = {};
  }
}

void Heartbeat::on_tick(Seconds elapsed) {
  std::lock_guard lock(mutex_);
  for (auto& [rank, peer] : peers_) {
    // A pause of this process must not use up much of a short limit.
    peer.silence += std::min(elapsed, std::max(kPingAfter * peer.limit, ControlMesh::kTick));
    if (peer.pinged || peer.silence < kPingAfter * peer.limit) continue;
    if (mesh_.send(rank, kGroup, {Frame::Type::Question, {}})) peer.pinged = Clock::now();
  }
}

}  // namespace mixcomm
