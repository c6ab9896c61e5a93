// The arguments of the bindings that run a kernel on flat arrays.
#pragma once

#include <string_view>

#include "core/dtype.h"
#include "python/python.h"

namespace mixcomm {

inline void require(bool holds, const char* problem) {
  if (!holds) throw nb::value_error(problem);
}

// The bytes of a contiguous array, or none for None.
class Memory {
 public:
  Memory(nb::handle array, int flags) {
    if (array.is_none()) return;
    if (PyObject_GetBuffer(array.ptr(), &view_, flags) != 0) throw nb::python_error();
  }
  Memory(const Memory&) = delete;
  ~Memory() { PyBuffer_Release(&view_); }

  std::byte* data() const { return static_cast<std::byte*>(view_.buf); }
  size_t size() const { return view_.len; }

 private:
  Py_buffer view_{};
};

inline DType float_named(std::string_view name) {
  const DType dtype(name, name == "float32" ? 4 : 2);
  using enum Scalar;
  require(dtype.scalar() == Float32 || dtype.scalar() == BFloat16 || dtype.scalar() == Float16,
          "the kernels take float32, bfloat16 and float16");
  return dtype;
}

}  // namespace mixcomm
