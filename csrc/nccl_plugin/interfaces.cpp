#include "nccl_plugin/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <cstdio>
#include <cstring>
#include <map>
#include <tuple>

#include "core/fork.h"
#include "nccl_plugin/settings.h"

namespace mixcomm::nccl {
namespace {

using Addresses = std::vector<Address>;

// These come last, whatever rate they claim: bridges of containers and virtual machines, which
// seldom lead to another host, networks that are laid over another, and Wi-Fi.
constexpr const char* kLastResorts[] = {"docker", "br-",    "virbr",   "lxcbr",  "lxdbr",
                                        "cni",    "podman", "flannel", "cilium", "vxlan",
                                        "tunl",   "tap",    "zt",      "wl"};
// What NCCL's own sockets assume of an interface that does not say.
constexpr int kUsualMegabits = 10'000;

// How a name in a list matches interfaces.
enum class Match { Exact, Prefix, ExactOrElsePrefix };

Ip ip_of(const sockaddr* address, int family) {
  Ip ip{static_cast<uint8_t>(family == AF_INET ? 4 : 6)};
  if (family == AF_INET) {
    std::memcpy(ip.bytes.data(), &reinterpret_cast<const sockaddr_in*>(address)->sin_addr, 4);
  } else {
    std::memcpy(ip.bytes.data(), &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr, 16);
  }
  return ip;
}

int count_bits(const Ip& mask) {
  int bits = 0;
  for (const uint8_t byte : mask.bytes) bits += std::popcount(byte);
  return bits;
}

// From "10.1.0.7", "10.1.0.0/16" or "10.1.0.0/255.255.0.0".
std::optional<Subnet> parse_subnet(const std::string& text) {
  const size_t slash = text.find('/');
  const std::optional<Ip> ip = Ip::parse(text.substr(0, slash));
  if (!ip) return std::nullopt;
  if (slash == text.npos) return Subnet{*ip, ip->bits()};
  const std::optional<Ip> mask = Ip::parse(text.substr(slash + 1));
  const auto bits = mask ? count_bits(*mask) : whole_number(text.substr(slash + 1));
  if (!bits || *bits > ip->bits()) return std::nullopt;
  return Subnet{*ip, *bits};
}

bool is_loopback(const Address& address) {
  const Ip& ip = address.subnet.ip;
  return ip.version == 4 ? ip.bytes[0] == 127 : ip == Ip::parse("::1");
}

// Of the interfaces that are up, the fastest first and last resorts last.
Addresses local_addresses() {
  ifaddrs* head;
  if (getifaddrs(&head) != 0) throw_errno("listing the network interfaces");
  std::multimap<std::tuple<bool, int, int>, Address> ranked;
  for (const ifaddrs* entry = head; entry; entry = entry->ifa_next) {
    const int family = entry->ifa_addr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((family != AF_INET && family != AF_INET6) || !(entry->ifa_flags & IFF_UP)) continue;
    const Ip ip = ip_of(entry->ifa_addr, family);
    // An IPv6 link-local address means nothing without the other host's interface.
    if (parse_subnet("fe80::/10")->contains(ip)) continue;
    const std::string name = entry->ifa_name;
    const bool is_last_resort =
        (entry->ifa_flags & (IFF_RUNNING | IFF_POINTOPOINT)) != IFF_RUNNING ||
        std::ranges::any_of(kLastResorts, [&](auto prefix) { return name.starts_with(prefix); });
    const Subnet subnet{ip, count_bits(ip_of(entry->ifa_netmask, family))};
    ranked.insert({{is_last_resort, -megabits_per_second(name), ip.version}, {name, subnet}});
  }
  freeifaddrs(head);
  Addresses addresses;
  for (const auto& [rank, address] : ranked) addresses.push_back(address);
  return addresses;
}

Addresses matching(const Addresses& all, const std::string& pattern, Match match) {
  const std::optional<Subnet> subnet = parse_subnet(pattern);
  const bool exact =
      match == Match::Exact ||
      (match == Match::ExactOrElsePrefix && std::ranges::count(all, pattern, &Address::interface));
  Addresses found;
  std::ranges::copy_if(all, std::back_inserter(found), [&](const Address& address) {
    if (subnet) return subnet->contains(address.subnet.ip);
    return exact ? address.interface == pattern : address.interface.starts_with(pattern);
  });
  return found;
}

// What any pattern in `list` matches, in the list's order.
Addresses matching_any(const Addresses& all, const std::string& list, Match match) {
  Addresses found;
  for (size_t begin = 0, end; begin < list.size(); begin = end + 1) {
    end = std::min(list.find(',', begin), list.size());
    std::string pattern = trimmed(list.substr(begin, end - begin));
    pattern.erase(0, pattern.find_first_not_of('^'));
    for (const Address& address : pattern.empty() ? Addresses() : matching(all, pattern, match)) {
      if (!std::ranges::count(found, address)) found.push_back(address);
    }
  }
  return found;
}

Addresses all_but(Addresses all, const Addresses& excluded) {
  std::erase_if(all, [&](const Address& address) {
    return is_loopback(address) || std::ranges::count(excluded, address);
  });
  return all;
}

std::string listing(const Addresses& addresses) {
  std::string text;
  for (const auto& [interface, subnet] : addresses) {
    text += (text.empty() ? "" : ", ") + interface + " (" + subnet.ip.text() + "/" +
            std::to_string(subnet.prefix_bits) + ")";
  }
  return text.empty() ? "none" : text;
}

// Keeps what a list such as "ib0,eth", "10.1.0.0/16" or "^docker,lo" allows. In NCCL's own
// variable a name is a prefix, unless a "=" comes before the list.
Addresses select(const Addresses& all, const Variable& variable, Match match) {
  std::string list = trimmed(variable.value);
  const bool excludes = list.starts_with('^');
  list.erase(0, excludes);
  if (match == Match::Prefix && list.starts_with('=')) {
    list.erase(0, 1);
    match = Match::Exact;
  }
  if (!excludes && list.find('^') != list.npos) {
    variable.refuse("a ^ goes first, and excludes the whole list");
  }
  const Addresses matched = matching_any(all, list, match);
  const Addresses chosen = excludes ? all_but(all, matched) : matched;
  if (chosen.empty()) {
    variable.refuse("it matches no network interface; those that are up: " + listing(all));
  }
  return chosen;
}

}  // namespace

std::optional<Ip> Ip::parse(const std::string& text) {
  if (Ip ip{4}; inet_pton(AF_INET, text.c_str(), ip.bytes.data()) == 1) return ip;
  if (Ip ip{6}; inet_pton(AF_INET6, text.c_str(), ip.bytes.data()) == 1) return ip;
  return std::nullopt;
}

std::string Ip::text() const {
  char buffer[INET6_ADDRSTRLEN];
  return inet_ntop(version == 4 ? AF_INET : AF_INET6, bytes.data(), buffer, sizeof buffer);
}

bool Subnet::contains(const Ip& other) const {
  for (int bit = 0; bit < prefix_bits; ++bit) {
    if ((ip.bytes[bit / 8] ^ other.bytes[bit / 8]) & (0x80 >> bit % 8)) return false;
  }
  return ip.version == other.version;
}

Interfaces Interfaces::from_environment() {
  const Addresses all = local_addresses();
  if (const auto ours = Variable::find("MIXCOMM_INTERFACE")) {
    return {select(all, *ours, Match::ExactOrElsePrefix), true};
  }
  if (const auto nccls = Variable::find("NCCL_SOCKET_IFNAME")) {
    return {select(all, *nccls, Match::Prefix), true};
  }
  if (all.empty()) throw std::runtime_error("no network interface is up");
  // NCCL wants a device even for a job on one host that has no network.
  const Addresses outward = all_but(all, {});
  return {outward.empty() ? all : outward, false};
}

std::optional<std::string> pci_path(const std::string& interface) {
  char path[PATH_MAX];
  if (!realpath(("/sys/class/net/" + interface + "/device").c_str(), path)) return std::nullopt;
  return path;
}

int megabits_per_second(const std::string& interface) {
  int megabits = 0;
  if (FILE* file = std::fopen(("/sys/class/net/" + interface + "/speed").c_str(), "re")) {
    if (std::fscanf(file, "%d", &megabits) != 1) megabits = 0;
    std::fclose(file);
  }
  return megabits > 0 ? megabits : kUsualMegabits;
}

}  // namespace mixcomm::nccl
