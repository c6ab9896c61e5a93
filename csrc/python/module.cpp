#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <system_error>
#include <vector>

#include "core/failure.h"
#include "core/fork.h"
#include "core/wait.h"
#include "kernels/kernels.h"
#include "python/python.h"

namespace mixcomm {
namespace {

// A worker never takes the GIL just to drop a reference: its next transfer would wait for it.
struct Dropped {
  std::mutex mutex;
  std::vector<PyObject*> objects;
};
Dropped* dropped = new Dropped;

void drop(void* object) {
  if (PyGILState_Check()) return Py_DecRef(static_cast<PyObject*>(object));
  std::lock_guard lock(dropped->mutex);
  dropped->objects.push_back(static_cast<PyObject*>(object));
  if (dropped->objects.size() > 1) return;
  Py_AddPendingCall([](void*) { return release_dropped_objects(), 0; }, nullptr);
}

void run_signal_handlers() {
  if (!PyGILState_GetThisThreadState() || gettid() != getpid()) return;
  HoldingGil gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Failed& failed) {
    failed.mark_seen();
    const Failure& failure = failed.failure();
    const nb::object type = nb::module_::import_("mixcomm.errors").attr(failure.error_class());
    const nb::object message = nb::bytes(failure.message.data(), failure.message.size())
                                   .attr("decode")("utf-8", "replace");
    PyErr_SetObject(type.ptr(), type(message, failure.ranks).ptr());
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace

std::shared_ptr<void> keep_alive(nb::handle object) { return {object.inc_ref().ptr(), drop}; }

void rethrow_comm_error(const nb::python_error& error) {
  const nb::object errors = nb::module_::import_("mixcomm.errors");
  for (size_t kind = std::size(Failure::kErrorClasses); kind-- > 0;) {
    if (!error.matches(errors.attr(Failure::kErrorClasses[kind]))) continue;
    throw Failed({static_cast<Failure::Kind>(kind),
                  nb::cast<std::vector<int>>(error.value().attr("ranks")),
                  nb::str(error.value()).c_str()});
  }
}

PyObject* raise_in_python(const std::exception_ptr& exception) {
  return PyObject_CallNoArgs(nb::cpp_function([&] { std::rethrow_exception(exception); }).ptr());
}

void release_dropped_objects() {
  std::vector<PyObject*> objects;
  {
    std::lock_guard lock(dropped->mutex);
    objects.swap(dropped->objects);
  }
  for (PyObject* object : objects) Py_DecRef(object);
}

}  // namespace mixcomm

NB_MODULE(_core, module) {
  using namespace mixcomm;
  // A communicator in a global, or in a daemon thread's frame, is no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  check_signals = run_signal_handlers;
  pthread_atfork(nullptr, nullptr, [] { dropped = new Dropped; });  // its mutex may be held

  module.def("kernel_level", [] { return kernels().name; });
  module.def("use_portable_kernels", use_portable_kernels);
  // Python's exit handlers cannot change the status.
  module.def("fail_at_exit", [] {
    on_exit(
        [](int status, void* pid) {
          if (status != 0 || reinterpret_cast<intptr_t>(pid) != getpid()) return;
          std::fflush(nullptr);
          _exit(1);
        },
        reinterpret_cast<void*>(intptr_t{getpid()}));
  });
  bind_tensors(module);
  bind_control(module);
  bind_calls(module);
  bind_runtime(module);
  bind_native(module);
  bind_libraries(module);
  bind_plan_cache(module);
  bind_codecs(module);
  bind_tracing(module);
}
