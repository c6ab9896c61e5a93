// This host's addresses, and which of them to use. The plugin runs without Python, so it repeats
// the rules of _bootstrap/interfaces.py, and a test compares the two.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace mixcomm::nccl {

struct Ip {
  uint8_t version = 0;  // 4 or 6
  std::array<uint8_t, 16> bytes = {};

  static std::optional<Ip> parse(const std::string& text);
  std::string text() const;
  int bits() const { return version == 4 ? 32 : 128; }
  bool operator==(const Ip&) const = default;
};

struct Subnet {
  Ip ip;
  int prefix_bits;

  bool contains(const Ip& other) const;
};

struct Address {
  std::string interface;
  Subnet subnet;

  bool operator==(const Address& other) const {
    return interface == other.interface && subnet.ip == other.subnet.ip;
  }
};

// What MIXCOMM_INTERFACE allows, or else NCCL_SOCKET_IFNAME, the preferred address first.
struct Interfaces {
  static Interfaces from_environment();

  std::vector<Address> addresses;
  bool named;  // whether the user chose them, so that streams must also leave from them
};

// A virtual interface has no path.
std::optional<std::string> pci_path(const std::string& interface);
int megabits_per_second(const std::string& interface);

}  // namespace mixcomm::nccl
