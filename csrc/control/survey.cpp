#include "control/survey.h"

#include <algorithm>

namespace mixcomm {
namespace {

// Linux sends a packet three times within this, if a round trip takes under 50 ms.
constexpr Seconds kLongestSurvey{0.8};
// The ranks that wait ask at about the same time, and share one survey.
constexpr Seconds kFreshFor{0.5};
// Each host is then checked by as many others, and a large job is not flooded with connections.
constexpr size_t kMostHosts = 32;

}  // namespace

const Survey::Results* Survey::results() {
  if (expires_ && !expires_->passed()) return &results_;
  if (!ends_) begin();
  return nullptr;
}

void Survey::add_sockets(std::vector<pollfd>& watched) const {
  for (const auto& [peer, check] : checks_) {
    if (check.probe) watched.push_back(check.probe->watched());
  }
}

void Survey::begin() {
  ends_.emplace(kLongestSurvey);
  for (int peer : mesh_.local_peers()) checks_[peer];
  // A full packet that is lost blocks its connection for good, so it cannot go on the control link.
  for (int peer : choose_remote_peers()) {
    checks_[peer].probe.emplace(*mesh_.locations().route(peer), NetworkProbe::Test::FullPacket);
  }
  std::erase_if(checks_, [&](const auto& check) {
    return !mesh_.send(check.first, kGroup, {Frame::Type::Question, {}});
  });
}

// One on each of the hosts that follow this one. The ranks of a host choose different ones.
std::vector<int> Survey::choose_remote_peers() const {
  std::map<std::string, std::vector<int>> ranks_on;
  for (int step = 1; step < mesh_.size(); ++step) {
    const int peer = (mesh_.rank() + step) % mesh_.size();
    if (!mesh_.locations().route(peer)) continue;
    const std::string host = mesh_.locations().host(peer);
    if (ranks_on.size() < kMostHosts || ranks_on.contains(host)) ranks_on[host].push_back(peer);
  }
  std::vector<int> chosen;
  for (const auto& [host, ranks] : ranks_on) chosen.push_back(ranks[mesh_.rank() % ranks.size()]);
  return chosen;
}

void Survey::on_frame(int peer, Frame frame) {
  if (frame.type == Frame::Type::Question) {
    mesh_.send(peer, kGroup, {Frame::Type::Answer, {}});
  } else if (const auto check = checks_.find(peer); check != checks_.end()) {
    check->second.has_answered = true;
  }
}

void Survey::on_tick(Seconds) {
  if (!ends_) return;
  bool is_complete = true;
  for (auto& [peer, check] : checks_) {
    if (check.probe) check.probe->advance();
    is_complete &= check.has_answered && (!check.probe || check.probe->is_over());
  }
  if (!is_complete && !ends_->passed()) return;
  results_.clear();
  for (const auto& [peer, check] : std::exchange(checks_, {})) {
    if (check.probe && check.probe->has_lost_packet()) {
      results_[peer] = Condition::LosesFullPackets;
    } else {
      results_[peer] = check.has_answered ? Condition::Answers : mesh_.condition_of_silent(peer);
    }
  }
  ends_.reset();
  expires_.emplace(kFreshFor);
  ControlMesh::tick_now();
}

}  // namespace mixcomm
