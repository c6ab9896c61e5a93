// What Python has decided about one kind of call, in a form that C++ can repeat.
#pragma once

#include <span>

#include "python/python.h"
#include "runtime/engine.h"

namespace mixcomm {

// The arguments that may change from one call of a kind to the next.
struct Operands {
  nb::handle communicator;
  // (), (x) or (out, x); or the lists of `all_reduce_many` and `exchange`.
  std::span<PyObject* const> tensors;
  nb::handle counts = Py_None, recv_counts = Py_None;
  Call call;  // `out` and `in` describe `tensors`, unless those are lists
};

class Plan {
 public:
  virtual ~Plan() = default;
  // Returns the call's result. Returns null, having changed nothing, if Python must make it.
  virtual nb::object run(Engine& engine, Operands& operands) const = 0;
};

// What a Python method returns in place of its result.
struct Planned {
  std::shared_ptr<const Plan> plan;
  nb::object result;
};

}  // namespace mixcomm
