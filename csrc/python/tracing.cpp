#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cmath>

#include "control/group.h"
#include "python/call_sites.h"

namespace mixcomm {
namespace {

using namespace nb::literals;

Record::Outcome outcome_of(bool succeeded) {
  return succeeded ? Record::Outcome::Done : Record::Outcome::Failed;
}

template <class T>
nb::bytes as_bytes(const std::vector<T>& items) {
  return nb::bytes(items.data(), items.size() * sizeof(T));
}

template <size_t N>
std::vector<std::string_view> listed(const std::string_view (&names)[N]) {
  return {std::begin(names), std::end(names)};
}

nb::dict names_in_records() {
  std::vector<std::string> dtypes{"other"};
  for (int scalar = 1; scalar <= static_cast<int>(Scalar::Complex128); ++scalar) {
    dtypes.push_back(DType(static_cast<Scalar>(scalar)).name());
  }
  nb::dict names;
  names["op"] = listed(kOpNames);
  names["backend"] = backend_names();
  names["dtype"] = dtypes;
  names["reduction"] = listed(kReductionNames);
  names["codec"] = listed(kCodecNames);
  return names;
}

nb::list totals(CallRecorder& recorder) {
  nb::list rows;
  for (const auto& [key, total] : recorder.log().totals()) {
    rows.append(nb::make_tuple(name_in(kOpNames, key.op), backend_info(key.backend).name, key.ranks,
                               key.bytes, key.rounded, kCodecNames[key.codec], total.calls,
                               total.bytes, total.nanoseconds, std::llround(total.saved_bytes)));
  }
  return rows;
}

nb::object run_as_async(CallRecorder& recorder, nb::callable body, std::string_view codec,
                        float compression) {
  const AtCallSite site(recorder);
  const Origin::Scope scope(
      {Origin::here().site, parse<uint8_t>(kCodecNames, codec), true, compression});
  return body();
}

std::string call_site_in_python(pthread_t thread) {
  if (!Py_IsInitialized()) return {};
  HoldingGil gil;
  // Python code gives up the GIL, and may ask for it back while the interpreter shuts down. No
  // destructor may run then, so the references are plain.
  const nb::object site = nb::steal(take_gil_or_sleep([thread] {
    PyObject* module = PyImport_ImportModule("mixcomm._tracing.call_sites");
    PyObject* found = module ? PyObject_CallMethod(module, "call_site_of", "k", thread) : nullptr;
    Py_XDECREF(module);
    return found;
  }));
  const char* text = site.is_valid() ? PyUnicode_AsUTF8AndSize(site.ptr(), nullptr) : nullptr;
  PyErr_Clear();
  return text ? text : "";
}

}  // namespace

void bind_tracing(nb::module_& module) {
  call_site_of = call_site_in_python;
  module.def("names_in_records", names_in_records);

  nb::class_<CallRecorder::Entry>(module, "Entry")
      .def(
          "end",
          [](CallRecorder::Entry& entry, bool succeeded, std::optional<int> peer) {
            entry.end(outcome_of(succeeded), peer);
          },
          "succeeded"_a, "peer"_a = nb::none())
      .def("mark_async", &CallRecorder::Entry::mark_async)
      .def("end_at", [](CallRecorder::Entry& entry, int64_t entered, int64_t ended) {
        entry.end(Record::Outcome::Done, entered, ended);
      });

  nb::class_<CallRecorder>(module, "CallRecorder")
      .def_prop_ro("is_logging", [](CallRecorder& recorder) { return recorder.log().on.load(); })
      .def_prop_ro("is_tracing", &CallRecorder::is_tracing)
      .def("run_as_async", run_as_async, "body"_a, "codec"_a = "", "compression"_a = 0)
      .def("add_wait", &CallRecorder::add_wait)
      .def("note_of_rank",
           [](CallRecorder& recorder, std::string_view topic, std::string_view text) {
             if (const auto trace = recorder.trace()) trace->note(topic, 0, text);
           })
      .def("totals", totals)
      .def("latest", [](CallRecorder& recorder, size_t most) {
        return as_bytes(recorder.log().latest(most));
      });

  nb::borrow<nb::class_<Group>>(module.attr("Group"))
      .def_prop_ro("recorder", &Group::recorder)
      .def("set_logging", &Group::set_logging)
      .def("trace_to",
           [](Group& group, int fd, std::string path) {
             group.trace_to(make_fork_safe<Trace>(Descriptor::duplicate(fd), std::move(path)));
           })
      .def("clock_readings", [](Group& group) {
        std::vector<ClockSync::Reading> readings;
        {
          WithoutGil released;
          readings = group.clock_readings();
        }
        return as_bytes(readings);
      });
}

}  // namespace mixcomm
