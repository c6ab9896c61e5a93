#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

#include "python/gil.h"

namespace nb = nanobind;

namespace mixcomm {

void bind_tensors(nb::module_& module);
void bind_control(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_native(nb::module_& module);
void bind_libraries(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_plan_cache(nb::module_& module);
void bind_codecs(nb::module_& module);
void bind_tracing(nb::module_& module);

// A reference to `object` that any thread may drop, with or without the GIL.
std::shared_ptr<void> keep_alive(nb::handle object);
// Drops, with the GIL held, the references that other threads have let go of.
void release_dropped_objects();

// For code that nanobind does not wrap: sets the Python error for `exception`, and returns null.
PyObject* raise_in_python(const std::exception_ptr& exception);

// Throws `error` as a Failed if it is a CommError.
void rethrow_comm_error(const nb::python_error& error);

// Runs `body`, which calls into Python, from any thread.
template <class Body>
auto with_gil(const Body& body) {
  HoldingGil gil;
  try {
    return body();
  } catch (const nb::python_error& error) {
    rethrow_comm_error(error);
    throw;
  }
}

inline nb::handle object_in(const std::shared_ptr<void>& kept) {
  return static_cast<PyObject*>(kept.get());
}

// The enumerator that `names` spells as `name`.
template <class Enum, size_t N>
Enum parse(const std::string_view (&names)[N], std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == std::end(names)) throw nb::value_error(("unknown: " + std::string(name)).c_str());
  return static_cast<Enum>(found - names);
}

}  // namespace mixcomm
