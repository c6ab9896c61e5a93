#pragma once

#include <sys/socket.h>

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace mixcomm {

using Endpoints = std::vector<std::pair<std::string, int>>;  // IP addresses and ports

// The way to a peer's listening socket, between the two addresses that its control link has.
struct ProbeRoute {
  sockaddr_storage source, target;
};

// Where the ranks of a control mesh are, also after their links have ended. Thread-safe.
class Locations {
 public:
  explicit Locations(int rank);

  void note_link(int peer, int socket);
  // A rank listens at `endpoints` for as long as it lives.
  void note_host(int peer, std::string host, const Endpoints& endpoints);

  // For a peer on this host. 0 if its process cannot be seen from here.
  pid_t pid(int peer) const;
  // For a peer on another host, if it listens at the address of its link.
  std::optional<ProbeRoute> route(int peer) const;
  // Those whose links lead to that address.
  std::vector<int> peers_at(const sockaddr_storage& address) const;

  // "node1 (10.0.0.1)"
  std::string host(int rank) const;
  // "rank 1 on node1 (10.0.0.1) and rank 2 on node2 (10.0.0.2)", which is the same at both ends.
  std::string name_link(int peer) const;

 private:
  struct Remote {
    ProbeRoute route;  // to port 0, until the listener's is known
    std::string host;
  };

  const int rank_;
  std::string host_name_;
  mutable std::mutex mutex_;
  std::map<int, Remote> remote_;
  std::map<int, pid_t> pids_;
};

}  // namespace mixcomm
