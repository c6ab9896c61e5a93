// Backends are numbered in the order in which they are registered. The number goes into
// signatures and trace records.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace mixcomm {

enum class BackendId : uint8_t { None };

struct BackendInfo {
  std::string name = "?";
  bool is_library = false;      // it does not compare the ranks' signatures
  bool stream_ordered = false;  // a call only puts its work on a GPU stream
};

// One thread at a time may register; any may look up.
BackendId register_backend(BackendInfo info);
// `id` may have come off the wire.
const BackendInfo& backend_info(BackendId id);
BackendId backend_named(std::string_view name);
std::vector<std::string> backend_names();

}  // namespace mixcomm
