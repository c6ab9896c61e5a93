#include "core/backend_id.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <stdexcept>

namespace mixcomm {
namespace {

// Never destroyed: the control thread may describe a call while the process exits. The last
// entry stays free, and stands for every unknown number.
auto& table = *new std::array<BackendInfo, 256>{{{"none"}}};
std::atomic<size_t> count = 1;

}  // namespace

BackendId register_backend(BackendInfo info) {
  if (count == table.size() - 1) throw std::length_error("there are too many backends");
  table[count] = std::move(info);
  return static_cast<BackendId>(count++);
}

const BackendInfo& backend_info(BackendId id) {
  const auto index = static_cast<size_t>(id);
  return index < count ? table[index] : table.back();
}

BackendId backend_named(std::string_view name) {
  const auto end = table.begin() + count;
  const auto found = std::ranges::find(table.begin(), end, name, &BackendInfo::name);
  if (found == end) throw std::invalid_argument("unknown backend: " + std::string(name));
  return static_cast<BackendId>(found - table.begin());
}

std::vector<std::string> backend_names() {
  std::vector<std::string> names;
  for (size_t index = 0; index < count; ++index) names.push_back(table[index].name);
  return names;
}

}  // namespace mixcomm
