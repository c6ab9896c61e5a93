#include "python/work.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>

namespace mixcomm {
namespace {

std::optional<double> seconds_of(nb::handle timeout) {
  if (timeout.is_none()) return std::nullopt;
  if (!PyLong_Check(timeout.ptr()) && !PyFloat_Check(timeout.ptr())) {
    throw nb::type_error(
        nb::str("timeout must be a number of seconds, not {!r}").format(timeout).c_str());
  }
  const double seconds = PyFloat_AsDouble(timeout.ptr());
  if (PyErr_Occurred()) throw nb::python_error();
  if (!(seconds >= 0)) {
    throw nb::value_error(nb::str("timeout={} must not be negative").format(timeout).c_str());
  }
  return seconds;
}

std::optional<int> wait(Work& work, nb::handle timeout) {
  if (!wait_for(*work.request, seconds_of(timeout))) {
    PyErr_Format(PyExc_TimeoutError, "the call has not completed after %S s; it is still running",
                 timeout.ptr());
    throw nb::python_error();
  }
  return work.returns_sender ? work.request->source() : std::nullopt;
}

// A program may keep a Work on the object that the Work keeps alive.
int traverse(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Work>(self)->communicator.ptr());
  return 0;
}

}  // namespace

void TracedWait::begin(Request& request, bool blocks_host) {
  if (request.group().inherited_by_fork() || request.is_done()) return;
  CallRecorder& recorder = request.group().recorder();
  site_.emplace(recorder);
  blocks_host ? void(waiting_.emplace(recorder)) : request.trace_wait();
}

bool wait_for(Request& request, std::optional<double> seconds) {
  const ReleaseDropped afterwards;
  const TracedWait wait(request, seconds || !request.is_stream_ordered());
  const WithoutGil released;
  return request.wait(seconds ? std::optional(Seconds(*seconds)) : std::nullopt);
}

void bind_work(nb::module_& module) {
  using namespace nb::literals;
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse)}, {}};
  nb::class_<Work>(module, "Work", nb::type_slots(slots),
                   "A call in flight. Its tensors must be left alone until it completes.")
      .def(
          "__init__",
          [](Work* self, Request& request, nb::object communicator, bool returns_sender) {
            new (self) Work{request.shared_from_this(), std::move(communicator), returns_sender};
          },
          "request"_a, "communicator"_a, "returns_sender"_a = false)
      .def(
          "is_completed", [](Work& work) { return work.request->test(); },
          nb::call_guard<WithoutGil>(),
          "Whether the call has ended, well or badly; `wait` tells which.")
      .def("__copy__", [](const Work& work) { return work; })
      .def("wait", wait, "timeout"_a = nb::none(),
           "Return or raise what the blocking call would.\n\n"
           "After `timeout` seconds it raises `TimeoutError`, and the call goes on.")
      .attr("__module__") = "mixcomm.work";
  module.def("request_of", [](Work& work) { return work.request; });
}

}  // namespace mixcomm
