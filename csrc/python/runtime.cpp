#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>

#include "python/python.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

using namespace nb::literals;
using ReleaseGil = nb::call_guard<WithoutGil>;

// Makes `body` callable from any thread.
std::function<void()> as_task(nb::handle body) {
  return [kept = keep_alive(body)] { with_gil([&] { object_in(kept)(); }); };
}

Call call_on(Call call, std::string_view backend) {
  call.signature.backend = parse<BackendId>(kBackendNames, backend);
  return call;
}

void then(Work& work, nb::callable callback) {
  work.then([kept = keep_alive(callback)] {
    HoldingGil gil;
    try {
      object_in(kept)();
    } catch (nb::python_error& error) {
      error.discard_as_unraisable(object_in(kept));
    }
  });
}

nb::dict counters_by_op(const Backend& backend) {
  nb::dict result;
  for (size_t op = 0; op < std::size(kOpNames); ++op) {
    const Backend::Counters& counters = backend.counters(static_cast<Op>(op));
    if (counters.calls == 0) continue;
    result[nb::cast(kOpNames[op])] = nb::make_tuple(counters.calls.load(), counters.bytes.load());
  }
  return result;
}

bool wait(Work& work, std::optional<double> seconds) {
  bool completed;
  {
    WithoutGil released;
    completed = work.wait(seconds ? std::optional(Seconds(*seconds)) : std::nullopt);
  }
  release_dropped_objects();
  return completed;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::class_<Work>(module, "Work")
      .def("is_completed", &Work::is_completed, ReleaseGil())
      .def("wait", wait, "timeout"_a = nb::none())
      .def("then", then)
      .def("sender", &Work::sender);

  nb::class_<Backend>(module, "Backend")
      .def("counters_by_op", counters_by_op)
      .def("count", [](Backend& backend, std::string_view op, size_t bytes) {
        backend.count(parse<Op>(kOpNames, op), bytes);
      });

  nb::class_<Engine>(module, "Engine")
      .def_static("create",
                  [](Group& group) { return make_fork_safe<Engine>(group.shared_from_this()); })
      .def("run", nb::overload_cast<Call&, Backend&>(&Engine::run), ReleaseGil())
      .def("submit",
           [](Engine& engine, Call call, Backend& backend) {
             release_dropped_objects();
             // It runs at once within a callback.
             std::optional<WithoutGil> released;
             if (engine.is_running_here()) released.emplace();
             return engine.submit(std::move(call), backend);
           })
      .def("run_body",
           [](Engine& engine, const Call& call, std::string_view backend, nb::callable body) {
             nb::object result;
             const Call routed = call_on(call, backend);
             {
               WithoutGil released;
               engine.run(routed, [&] { with_gil([&] { result = body(); }); });
             }
             return result;
           })
      .def("submit_body",
           [](Engine& engine, const Call& call, std::string_view backend, nb::callable body) {
             return engine.submit(call_on(call, backend), as_task(body));
           })
      .def("submit_callback",
           [](Engine& engine, nb::callable callback) {
             release_dropped_objects();
             return engine.submit_callback(as_task(callback));
           })
      .def("set_delay", [](Engine& engine, double seconds) { engine.set_delay(Seconds(seconds)); })
      .def("perform", &Engine::perform, ReleaseGil())
      .def("take_entry", &Engine::take_entry)
      .def("check_library_calls", &Engine::check_library_calls)
      .def("reject",
           [](Engine& engine, std::string_view op) { engine.reject(parse<Op>(kOpNames, op)); })
      .def("is_idle", &Engine::is_idle, ReleaseGil())
      .def("close", &Engine::close, ReleaseGil());
}

}  // namespace mixcomm
