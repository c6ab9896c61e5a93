#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>

#include "python/gil.h"
#include "runtime/queue.h"
#include "runtime/transfer.h"

namespace nb = nanobind;

namespace mixcomm {

void bind_tensors(nb::module_& module);
void bind_control(nb::module_& module);
void bind_calls(nb::module_& module);
void bind_native(nb::module_& module);
void bind_libraries(nb::module_& module);
void bind_signals(nb::module_& module);
void bind_runtime(nb::module_& module);
void bind_work(nb::module_& module);
void bind_plans(nb::module_& module);
void bind_plan_cache(nb::module_& module);
void bind_codecs(nb::module_& module);
void bind_call_sites(nb::module_& module);
void bind_tracing(nb::module_& module);
void bind_adam(nb::module_& module);

// A reference to `object` that any thread may drop, with or without the GIL.
std::shared_ptr<void> keep_alive(nb::handle object);
// Drops, with the GIL held, the references that other threads have let go of.
void release_dropped_objects();
// Does that when it ends. What this thread lets go of meanwhile thus needs no call from Python.
class ReleaseDropped {
 public:
  ReleaseDropped();
  ReleaseDropped(const ReleaseDropped&) = delete;
  ~ReleaseDropped();
};

inline bool is_list_or_tuple(nb::handle object) {
  return PyList_CheckExact(object.ptr()) || PyTuple_CheckExact(object.ptr());
}

// For code that nanobind does not wrap: sets the Python error for `exception`, and returns null.
PyObject* raise_in_python(const std::exception_ptr& exception);

// A Python exception that any thread may keep, and that can be raised more than once.
template <class Base>
struct Raised : Base {
  const char* what() const noexcept override { return text.c_str(); }
  std::shared_ptr<std::shared_ptr<void>> value;
  std::string text;
};
using PythonError = Raised<std::exception>;
using PythonInterrupt = Raised<Interrupt>;

// What a CommError says.
Failure failure_in(nb::handle error);
// Throws `error` as a Failed if it is a CommError, as a PythonError if it is another Exception,
// and else as a PythonInterrupt.
[[noreturn]] void rethrow_from_python(nb::python_error& error);
[[noreturn]] void rethrow_as_interrupt(nb::python_error& error);

// While one lives, Python code on this thread works for mixcomm: a failure that is raised there
// has not been seen by the program.
class InternalCode {
 public:
  explicit InternalCode(bool internal = true) : outer_(std::exchange(active, internal)) {}
  InternalCode(const InternalCode&) = delete;
  ~InternalCode() { active = outer_; }
  static inline thread_local bool active = false;

 private:
  const bool outer_;
};

// Runs `body`, which calls into mixcomm's Python for `group`, from any thread.
template <class Body>
auto in_python(Group& group, const Body& body) {
  const HoldingGil gil;
  const InternalCode internal;
  try {
    return body();
  } catch (nb::python_error& error) {
    try {
      rethrow_from_python(error);
    } catch (const Failed&) {
      group.check();  // The group's own error knows whether the program has seen it.
      throw;
    }
  }
}

// Runs `submit`, which within a task runs the call at once.
template <class Submit>
std::shared_ptr<Request> submit_to(Queue& queue, const Submit& submit) {
  queue.group()->refuse_forked_child();
  release_dropped_objects();
  std::optional<WithoutGil> released;
  if (queue.is_running_here()) released.emplace();
  return submit();
}

// Each is a buffer, a peer (None for any) and a tag.
using Messages = std::vector<std::tuple<Buffer, std::optional<int>, int>>;
// Receives come first.
std::vector<Transfer> as_transfers(Messages sends, Messages receives);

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
