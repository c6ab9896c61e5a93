#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <vector>

#include "control/mesh.h"

namespace mixcomm {

// One group's share of the control mesh. It takes ranks within the group, and never blocks.
class ControlChannel {
 public:
  ControlChannel(std::shared_ptr<ControlMesh> mesh, uint64_t id, std::vector<int> world_ranks,
                 int rank)
      : id_(id), world_ranks_(std::move(world_ranks)), rank_(rank), mesh_(std::move(mesh)) {}

  uint64_t id() const { return id_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(world_ranks_.size()); }
  const std::vector<int>& world_ranks() const { return world_ranks_; }
  // -1 for a rank outside the group.
  int rank_of(int world_rank) const {
    const auto found = std::ranges::find(world_ranks_, world_rank);
    return found == world_ranks_.end() ? -1 : static_cast<int>(found - world_ranks_.begin());
  }

  // A frame to this rank itself, or after `close`, is dropped.
  void send(int to, Frame frame) {
    std::lock_guard lock(mutex_);
    if (mesh_) mesh_->send(world_ranks_[to], id_, std::move(frame));
  }
  void send_to_peers(Frame::Type type, const std::string& payload = {}) {
    for (int peer = 0; peer < size(); ++peer) send(peer, {type, payload});
  }

  // Null after `close`.
  std::shared_ptr<ControlMesh> mesh() const {
    std::lock_guard lock(mutex_);
    return mesh_;
  }
  void close() {
    const std::shared_ptr<ControlMesh> last = mesh();
    last->detach(id_);
    std::lock_guard lock(mutex_);
    mesh_.reset();
  }

 private:
  const uint64_t id_;
  const std::vector<int> world_ranks_;
  const int rank_;
  mutable std::mutex mutex_;
  std::shared_ptr<ControlMesh> mesh_;
};

}  // namespace mixcomm
