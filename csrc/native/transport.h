#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <unordered_map>
#include <vector>

#include "core/layout.h"
#include "native/shm/shared_ring.h"
#include "native/tcp/connection.h"

namespace mixcomm {

// A rank's ways to its peers: rings in shared memory for sends within its host, and TCP streams to
// the others. The communicator that makes it shares it with later ones among its ranks, so these
// grow with the peers alone. It closes when the last user lets go. Thread-safe.
class Transport : public std::enable_shared_from_this<Transport> {
 public:
  struct Release {
    void operator()(Transport* transport) const { transport->release(); }
  };
  using Use = std::unique_ptr<Transport, Release>;
  // To a rank on another host.
  struct Connections {
    Connections(TcpConnector& connector, int peer, bool connects_for_collectives);
    std::array<TcpConnection*, 3> all() { return {&collectives, &ours, &theirs}; }

    TcpConnection collectives;
    TcpConnection ours, theirs;  // for sends, by which end connects
  };

  static size_t bytes_for(int local_ranks);
  // The ranks of `layout` and `connector` are places in `world_ranks`.
  Transport(uint64_t id, const std::vector<int>& world_ranks, int rank, const Layout& layout,
            std::shared_ptr<Mapping> memory, std::unique_ptr<TcpConnector> connector);
  // From now on, the progress thread does what may not wait for the program's next call.
  void start_tending();

  // Equal on the ranks that made it together.
  uint64_t id() const { return id_; }
  // Null if it has closed. The Use must not outlive the Transport.
  Use use();
  void release();

  int streams() const { return connector_->streams(); }
  SharedRing& ring(int world_rank) { return rings_.at(world_rank); }
  Connections& connections(int world_rank) { return connections_.at(world_rank); }
  // Rung whenever a rank on this host has written to a ring of ours, or read from one.
  Doorbell& bell() const { return attention_.bell; }

 private:
  std::optional<Seconds> tend();

  const uint64_t id_;
  const std::shared_ptr<Mapping> memory_;
  Attention& attention_;
  const std::unique_ptr<TcpConnector> connector_;
  std::unordered_map<int, SharedRing> rings_;
  std::unordered_map<int, Connections> connections_;
  std::mutex mutex_;
  int users_ = 0;
  bool is_closed_ = false;
};

}  // namespace mixcomm
