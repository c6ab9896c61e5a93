// NCCL's data types, and its arithmetic on them.
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <nccl.h>

#include <cstdlib>
#include <span>
#include <string>
#include <type_traits>

namespace stand_in {

// Calls `function` with a value of the C++ type that stands for `type`.
auto with_type(ncclDataType_t type, auto function) {
  switch (type) {
      // clang-format off
    case ncclInt8:     return function(int8_t());
    case ncclUint8:    return function(uint8_t());
    case ncclInt32:    return function(int32_t());
    case ncclUint32:   return function(uint32_t());
    case ncclInt64:    return function(int64_t());
    case ncclUint64:   return function(uint64_t());
    case ncclFloat16:  return function(c10::Half());
    case ncclBfloat16: return function(c10::BFloat16());
    case ncclFloat32:  return function(float());
    case ncclFloat64:  return function(double());
    default:           std::abort();
      // clang-format on
  }
}

inline size_t size_of(ncclDataType_t type) {
  return with_type(type, [](auto value) { return sizeof value; });
}

struct Reduction {
  ncclRedOp_t op;
  // A premultiplied sum has its factor in one of these.
  std::string host_factor;
  const void* device_factor = nullptr;

  // What this rank contributes. NCCL averages floats by scaling them before it adds them.
  template <class T>
  void scale(std::span<T> x, int ranks) const {
    const void* given = host_factor.empty() ? device_factor : host_factor.data();
    if (!given && (op != ncclAvg || std::is_integral_v<T>)) return;
    const T factor = given ? *static_cast<const T*>(given) : T(1.0 / ranks);
    for (T& value : x) value = T(value * factor);
  }

  template <class T>
  void fold(std::span<T> out, const T* rows, int ranks) const {
    for (size_t i = 0; i < out.size(); ++i) {
      T total = rows[i];
      for (int rank = 1; rank < ranks; ++rank) {
        const T value = rows[rank * out.size() + i];
        if (op == ncclSum || op == ncclAvg) total = T(total + value);
        if (op == ncclProd) total = T(total * value);
        if ((op == ncclMin && value < total) || (op == ncclMax && value > total)) total = value;
      }
      out[i] = op == ncclAvg && std::is_integral_v<T> ? T(total / ranks) : total;
    }
  }
};

}  // namespace stand_in
