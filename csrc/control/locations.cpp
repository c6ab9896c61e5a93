#include "control/locations.h"

#include <netdb.h>
#include <netinet/in.h>
#include <unistd.h>

#include <climits>

#include "core/failure.h"

namespace mixcomm {
namespace {

// IPv4 and IPv6 keep it in the same place.
in_port_t& port_of(sockaddr_storage& address) {
  return reinterpret_cast<sockaddr_in&>(address).sin_port;
}

std::string ip_of(const sockaddr_storage& address) {
  char ip[NI_MAXHOST] = {};
  getnameinfo(reinterpret_cast<const sockaddr*>(&address), sizeof address, ip, sizeof ip, nullptr,
              0, NI_NUMERICHOST);
  return ip;
}

std::string name_host(const std::string& name, const sockaddr_storage& address) {
  return name + " (" + ip_of(address) + ")";
}

}  // namespace

Locations::Locations(int rank) : rank_(rank) {
  char name[HOST_NAME_MAX + 1] = {};
  gethostname(name, sizeof name);
  host_name_ = name;
}

void Locations::note_link(int peer, int socket) {
  ProbeRoute route{};
  socklen_t length = sizeof route.source;
  getsockname(socket, reinterpret_cast<sockaddr*>(&route.source), &length);
  std::lock_guard lock(mutex_);
  if (route.source.ss_family == AF_UNIX) {
    ucred process{};
    length = sizeof process;
    getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &process, &length);
    pids_[peer] = process.pid;
  } else {
    getpeername(socket, reinterpret_cast<sockaddr*>(&route.target), &length);
    port_of(route.source) = port_of(route.target) = 0;
    remote_[peer] = {route, {}};
  }
}

void Locations::note_host(int peer, std::string host, const Endpoints& endpoints) {
  std::lock_guard lock(mutex_);
  const auto found = remote_.find(peer);
  if (found == remote_.end()) return;
  found->second.host = std::move(host);
  sockaddr_storage& target = found->second.route.target;
  for (const auto& [ip, port] : endpoints) {
    if (ip == ip_of(target)) port_of(target) = htons(port);
  }
}

pid_t Locations::pid(int peer) const {
  std::lock_guard lock(mutex_);
  return pids_.contains(peer) ? pids_.at(peer) : 0;
}

std::optional<ProbeRoute> Locations::route(int peer) const {
  std::lock_guard lock(mutex_);
  if (!remote_.contains(peer)) return std::nullopt;
  ProbeRoute route = remote_.at(peer).route;
  return port_of(route.target) ? std::optional(route) : std::nullopt;
}

std::vector<int> Locations::peers_at(const sockaddr_storage& address) const {
  const std::string ip = ip_of(address);
  std::lock_guard lock(mutex_);
  std::vector<int> found;
  for (const auto& [peer, remote] : remote_) {
    if (ip_of(remote.route.target) == ip) found.push_back(peer);
  }
  return found;
}

std::string Locations::host(int rank) const {
  std::lock_guard lock(mutex_);
  if (const auto found = remote_.find(rank); found != remote_.end()) {
    return name_host(found->second.host, found->second.route.target);
  }
  return remote_.empty() ? host_name_ : name_host(host_name_, remote_.begin()->second.route.source);
}

std::string Locations::name_link(int peer) const {
  const std::string theirs = name_ranks({peer}) + " on " + host(peer);
  std::lock_guard lock(mutex_);
  std::string ours = name_ranks({rank_}) + " on ";
  ours +=
      remote_.contains(peer) ? name_host(host_name_, remote_.at(peer).route.source) : host_name_;
  return rank_ < peer ? ours + " and " + theirs : theirs + " and " + ours;
}

}  // namespace mixcomm
