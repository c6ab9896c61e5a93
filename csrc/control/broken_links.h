#pragma once

#include <map>
#include <vector>

#include "control/mesh.h"
#include "control/network_probe.h"

namespace mixcomm {

// Finds out why a link between hosts broke. A firewall may reset it, but so does a process that
// dies with unread frames. A rank listens for as long as it lives, so its host is asked.
class BrokenLinks final : public ControlMesh::Listener {
 public:
  static constexpr uint64_t kGroup = UINT64_MAX - 4;

  explicit BrokenLinks(ControlMesh& mesh) : mesh_(mesh) {}

  // Answers the peers' probes there.
  void add_listener(Descriptor socket);
  // Reports the end of the link to the mesh, as `if_dead` if nothing listens at `route`.
  void examine(int peer, const ProbeRoute& route, LinkEnd if_dead);
  void add_sockets(std::vector<pollfd>& watched) const;

 private:
  struct Broken {
    std::optional<LinkEnd> advance();

    ProbeRoute route;
    LinkEnd if_dead;
    NetworkProbe probe{route, NetworkProbe::Test::Process};
    int tries = 1;
    bool was_over = false;
    Clock::time_point since = Clock::now();  // the link broke, and later the probe was over
  };

  void on_frame(int, Frame) override {}
  void on_disconnect(int, LinkEnd) override {}
  void on_tick(Seconds elapsed) override;
  void answer_probes(const Descriptor& listener);

  ControlMesh& mesh_;
  std::vector<Descriptor> listeners_;
  std::map<int, Broken> broken_;
};

}  // namespace mixcomm
