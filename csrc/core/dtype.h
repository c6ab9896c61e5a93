#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace mixcomm {

// An element type. Opaque stands for any other: it can be copied but not reduced.
enum class Scalar : uint8_t {
  Opaque,
  Bool,
  Int8,
  Int16,
  Int32,
  Int64,
  UInt8,
  UInt16,
  UInt32,
  UInt64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  Complex64,
  Complex128,
};

class DType {
 public:
  DType() = default;
  explicit DType(Scalar scalar);
  // `name` is spelt as NumPy and torch spell it. Of an unknown name only a hash is kept.
  DType(std::string_view name, uint32_t size);

  Scalar scalar() const { return scalar_; }
  uint32_t size() const { return size_; }
  std::string name() const;
  bool operator==(const DType&) const = default;

 private:
  uint32_t size_ = 1;
  uint16_t name_hash_ = 0;
  Scalar scalar_ = Scalar::Opaque;
  uint8_t padding_ = 0;  // this type goes on the wire
};

}  // namespace mixcomm
