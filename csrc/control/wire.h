// Plain structs go on the wire as they lie in memory: both targets are little-endian, and ranks
// compare their protocol versions when they meet.
#pragma once

#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

namespace mixcomm {

template <class T>
std::string to_wire(const T& value) {
  static_assert(std::has_unique_object_representations_v<T>, "padding would go on the wire");
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// Takes a T off the front of `bytes`, if they hold one.
template <class T>
std::optional<T> take(std::string_view& bytes) {
  if (bytes.size() < sizeof(T)) return std::nullopt;
  T value;
  std::memcpy(&value, bytes.data(), sizeof value);
  bytes.remove_prefix(sizeof value);
  return value;
}

}  // namespace mixcomm
