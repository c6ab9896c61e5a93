#pragma once

#include <map>
#include <mutex>
#include <vector>

#include "control/mesh.h"

namespace mixcomm {

// Pings peers from the control thread, to tell a stopped or unreachable rank from a busy one.
// It answers all pings, but sends them only to the world ranks that it has been told to watch.
class Heartbeat final : public ControlMesh::Listener {
 public:
  static constexpr uint64_t kGroup = UINT64_MAX - 2;

  explicit Heartbeat(ControlMesh& mesh) : mesh_(mesh) {}

  // `limit` is the time within which a silent peer is to be shut out.
  void watch(const std::vector<int>& peers, Seconds limit);
  // None of `peers` if all answer. Once one has had its time, those that have had half of theirs,
  // since a rank that is cut off must not give up on one peer and then be heard by the next.
  std::vector<int> silent(const std::vector<int>& peers) const;
  // Whether the peer may have shut this rank out by now, without our hearing of it.
  bool is_out_of_touch(int peer) const;

 private:
  struct Peer {
    Seconds limit;
    Seconds silence{};  // leaves out the time for which this process was stopped
    Clock::time_point last_contact = Clock::now();
    std::optional<Clock::time_point> pinged = std::nullopt;
  };

  void on_frame(int peer, Frame frame) override;
  void on_disconnect(int, LinkEnd) override {}
  void on_tick(Seconds elapsed) override;

  ControlMesh& mesh_;
  mutable std::mutex mutex_;
  std::map<int, Peer> peers_;
};

}  // namespace mixcomm
