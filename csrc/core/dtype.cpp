#include "core/dtype.h"

#include <iterator>

#include "core/hash.h"

namespace mixcomm {
namespace {

struct Known {
  std::string_view name;
  uint32_t size;
};

// In the order of Scalar.
constexpr Known kKnown[] = {
    {"", 1},        {"bool", 1},    {"int8", 1},      {"int16", 2},
    {"int32", 4},   {"int64", 8},   {"uint8", 1},     {"uint16", 2},
    {"uint32", 4},  {"uint64", 8},  {"float16", 2},   {"bfloat16", 2},
    {"float32", 4}, {"float64", 8}, {"complex64", 8}, {"complex128", 16},
};

// Opaque types that are common enough to be named in a message.
constexpr std::string_view kFamiliar[] = {"float8_e4m3fn",   "float8_e5m2",    "float8_e4m3fnuz",
                                          "float8_e5m2fnuz", "float8_e8m0fnu", "complex32"};

uint16_t hash_name(std::string_view name) { return static_cast<uint16_t>(hash_of(name)); }

}  // namespace

DType::DType(Scalar scalar) : size_(kKnown[static_cast<size_t>(scalar)].size), scalar_(scalar) {}

DType::DType(std::string_view name, uint32_t size) : size_(size) {
  for (size_t i = 1; i < std::size(kKnown); ++i) {
    if (kKnown[i].name == name && kKnown[i].size == size) scalar_ = static_cast<Scalar>(i);
  }
  if (scalar_ == Scalar::Opaque) name_hash_ = hash_name(name);
}

std::string DType::name() const {
  const auto index = static_cast<size_t>(scalar_);
  if (index > 0 && index < std::size(kKnown)) return std::string(kKnown[index].name);
  for (std::string_view name : kFamiliar) {
    if (hash_name(name) == name_hash_) return std::string(name);
  }
  return std::to_string(size_) + "-byte type #" + std::to_string(name_hash_);
}

}  // namespace mixcomm
