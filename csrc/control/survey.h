#pragma once

#include <map>
#include <optional>
#include <vector>

#include "control/condition.h"
#include "control/mesh.h"
#include "control/network_probe.h"

namespace mixcomm {

// Checks on the other ranks of this host, and on the network to other hosts, when a call has
// stalled. For the control thread.
class Survey final : public ControlMesh::Listener {
 public:
  static constexpr uint64_t kGroup = UINT64_MAX - 5;
  using Results = std::map<int, Condition>;  // by world rank

  explicit Survey(ControlMesh& mesh) : mesh_(mesh) {}

  // Null unless a survey has just ended. Then one begins, unless it is under way.
  const Results* results();
  void add_sockets(std::vector<pollfd>& watched) const;

 private:
  struct Check {
    std::optional<NetworkProbe> probe;
    bool has_answered = false;
  };

  void on_frame(int peer, Frame frame) override;
  void on_disconnect(int peer, LinkEnd) override { checks_.erase(peer); }
  void on_tick(Seconds elapsed) override;
  void begin();
  std::vector<int> choose_remote_peers() const;

  ControlMesh& mesh_;
  std::map<int, Check> checks_;
  std::optional<Deadline> ends_, expires_;
  Results results_;
};

}  // namespace mixcomm
