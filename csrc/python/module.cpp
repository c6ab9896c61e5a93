#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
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
  SpinLock mutex;
  std::vector<PyObject*> objects;
  std::atomic<bool> any = false, is_announced = false;
};
Dropped* dropped = new Dropped;
thread_local int releases_to_come = 0;

void drop(void* object) {
  if (holds_gil()) return Py_DecRef(static_cast<PyObject*>(object));
  if (!Py_IsInitialized()) return;
  {
    std::lock_guard lock(dropped->mutex);
    dropped->objects.push_back(static_cast<PyObject*>(object));
    dropped->any.store(true, std::memory_order_relaxed);
  }
  if (releases_to_come > 0 || dropped->is_announced.exchange(true)) return;
  const auto release = [](void*) {
    dropped->is_announced = false;
    release_dropped_objects();
    return 0;
  };
  if (Py_AddPendingCall(release, nullptr) != 0) dropped->is_announced = false;
}

// The traceback is about to lead to the request that keeps the exception: a cycle that Python
// could not collect. So a copy is kept for the next time.
void raise_kept(std::shared_ptr<void>& kept) {
  const nb::object value = nb::borrow(object_in(kept));
  try {
    kept = keep_alive(nb::module_::import_("copy").attr("copy")(value));
  } catch (const nb::python_error&) {
    // Not every exception can be copied.
  }
  PyErr_SetObject(value.type().ptr(), value.ptr());
}

template <class Error>
Error keep_error(nb::python_error& error) {
  error.restore();
  PyObject *type, *raw, *traceback;
  PyErr_Fetch(&type, &raw, &traceback);
  PyErr_NormalizeException(&type, &raw, &traceback);
  if (traceback) PyException_SetTraceback(raw, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  const nb::object value = nb::steal(raw);
  const nb::object text = nb::steal(PyObject_Str(raw));
  const char* message = text.is_valid() ? PyUnicode_AsUTF8AndSize(text.ptr(), nullptr) : nullptr;
  PyErr_Clear();
  Error kept;
  kept.value = std::make_shared<std::shared_ptr<void>>(keep_alive(value));
  kept.text = nb::cast<std::string>(value.type().attr("__name__"));
  if (message && *message) kept.text += ": " + std::string(message);
  return kept;
}

nb::object decoded(const std::string& text) {
  return nb::bytes(text.data(), text.size()).attr("decode")("utf-8", "replace");
}

void translate(const std::exception_ptr& exception, void*) {
  try {
    std::rethrow_exception(exception);
  } catch (const Failed& failed) {
    if (!InternalCode::active) failed.mark_seen();
    const Failure& failure = failed.failure();
    const nb::object type = nb::module_::import_("mixcomm.errors").attr(failure.error_class());
    const nb::object error = type(decoded(failure.message), failure.ranks);
    nb::dict sites;
    for (const auto& [rank, site] : failure.sites) sites[nb::int_(rank)] = decoded(site);
    error.attr("_cause") = name_in(Failure::kCauseNames, failure.cause);
    error.attr("_sites") = sites;
    PyErr_SetObject(type.ptr(), error.ptr());
  } catch (const PythonError& error) {
    raise_kept(*error.value);
  } catch (const PythonInterrupt& error) {
    const nb::handle value = object_in(*error.value);
    PyErr_SetObject(value.type().ptr(), value.ptr());
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
  }
}

}  // namespace

std::shared_ptr<void> keep_alive(nb::handle object) { return {object.inc_ref().ptr(), drop}; }

Failure failure_in(nb::handle error) {
  return {parse<Failure::Cause>(Failure::kCauseNames, nb::cast<std::string>(error.attr("_cause"))),
          nb::cast<std::vector<int>>(error.attr("ranks")), nb::str(error).c_str(),
          nb::cast<std::map<int, std::string>>(error.attr("_sites")),
          nb::isinstance(error, nb::module_::import_("mixcomm.errors").attr("CommTimeoutError"))};
}

void rethrow_as_interrupt(nb::python_error& error) { throw keep_error<PythonInterrupt>(error); }

void rethrow_from_python(nb::python_error& error) {
  if (!error.matches(PyExc_Exception)) rethrow_as_interrupt(error);
  if (error.matches(nb::module_::import_("mixcomm.errors").attr("CommError"))) {
    throw Failed(failure_in(error.value()));
  }
  throw keep_error<PythonError>(error);
}

PyObject* raise_in_python(const std::exception_ptr& exception) {
  return PyObject_CallNoArgs(nb::cpp_function([&] { std::rethrow_exception(exception); }).ptr());
}

void release_dropped_objects() {
  while (dropped->any.load(std::memory_order_relaxed)) {
    std::unique_lock lock(dropped->mutex);
    PyObject* object = dropped->objects.back();
    dropped->objects.pop_back();
    dropped->any.store(!dropped->objects.empty(), std::memory_order_relaxed);
    lock.unlock();
    Py_DecRef(object);
  }
}

ReleaseDropped::ReleaseDropped() { ++releases_to_come; }

ReleaseDropped::~ReleaseDropped() {
  --releases_to_come;
  release_dropped_objects();
}

}  // namespace mixcomm

NB_MODULE(_core, module) {
  using namespace mixcomm;
  // A communicator in a global, or in a daemon thread's frame, is no leak worth a warning.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate);
  pthread_atfork(nullptr, nullptr, [] { dropped = new Dropped; });  // its mutex may be held

  module.def("kernel_level", [] { return kernels().name; });
  module.def("kernel_levels", [] {
    nb::list names;
    for (const Kernels* set : available_kernels()) names.append(set->name);
    return names;
  });
  module.def("use_kernel_level", [](std::string_view name) {
    for (const Kernels* set : available_kernels()) {
      if (set->name == name) return use_kernels(*set);
    }
    throw nb::value_error("this processor does not run those kernels");
  });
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
  bind_signals(module);
  bind_tensors(module);
  bind_control(module);
  bind_calls(module);
  bind_runtime(module);
  bind_native(module);
  bind_libraries(module);
  bind_work(module);
  bind_plans(module);
  bind_plan_cache(module);
  bind_codecs(module);
  bind_call_sites(module);
  bind_tracing(module);
  bind_adam(module);
}
