#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include "python/call_sites.h"
#include "python/polled.h"
#include "python/work.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

using namespace nb::literals;
using ReleaseGil = nb::call_guard<WithoutGil>;
using Kind = Queue::Kind;

// Makes `body` callable from any thread.
std::function<void()> as_body(const std::shared_ptr<Group>& group, nb::handle body) {
  return [group, kept = keep_alive(body)] { in_python(*group, [&] { object_in(kept)(); }); };
}

// The same for a function whose exception has nobody to go to. An interrupt goes on to the
// thread's own wait.
std::function<void()> as_callback(nb::handle callback) {
  if (callback.is_none()) return nullptr;
  return [kept = keep_alive(callback)] {
    const HoldingGil gil;
    const InternalCode program(false);
    try {
      object_in(kept)();
    } catch (nb::python_error& error) {
      if (!error.matches(PyExc_Exception) && !in_background_thread()) rethrow_as_interrupt(error);
      error.discard_as_unraisable(object_in(kept));
    }
  };
}

Call call_on(Call call, std::string_view backend) {
  call.signature.backend = backend_named(backend);
  return call;
}

// Has `run` run `body`, and returns what that returns.
template <class Run>
nb::object result_of(Group& group, nb::callable body, const Run& run) {
  nb::object result;
  {
    WithoutGil released;
    run([&] { in_python(group, [&] { result = body(); }); });
  }
  return result;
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

void bind_request(nb::module_& module) {
  nb::class_<Request>(module, "Request")
      .def_static(
          "all_of",
          [](Group& group, std::vector<Request*> parts, nb::handle finish) {
            std::vector<std::shared_ptr<Request>> shared;
            for (Request* part : parts) shared.push_back(part->shared_from_this());
            const auto owner = group.shared_from_this();
            return Request::all_of(owner, std::move(shared),
                                   finish.is_none() ? nullptr : as_body(owner, finish));
          },
          "group"_a, "parts"_a, "finish"_a = nb::none())
      .def_static("on_stream",
                  [](Group& group, nb::handle operation) {
                    return PolledRequests::on_stream(group.shared_from_this(), operation);
                  })
      .def("test", &Request::test, ReleaseGil())
      .def("finish_if_brief",
           [](Request& request) {
             const TracedWait wait(request, true);
             const WithoutGil released;
             return request.finish_if_brief();
           })
      .def("wait", wait_for, "timeout"_a = nb::none())
      .def(
          "wait_for_future", [](Request& request) { request.wait(std::nullopt, Tensors::Keep); },
          ReleaseGil())
      .def("trace_wait",
           [](Request& request) {
             request.group().refuse_forked_child();
             const AtCallSite site(request.group().recorder());
             request.trace_wait();
           })
      .def(
          "on_done",
          [](Request& request, nb::callable callback, nb::handle on_overtaken) {
            Callback both{as_callback(callback), as_callback(on_overtaken)};
            WithoutGil released;
            return request.on_done(std::move(both));
          },
          "callback"_a, "on_overtaken"_a = nb::none())
      .def("set_deadline",
           [](Request& request, double limit) { request.set_deadline(Seconds(limit)); })
      .def_prop_ro("is_stream_ordered", &Request::is_stream_ordered)
      .def_prop_ro("source", &Request::source);
}

void bind_queue(nb::module_& module) {
  nb::class_<Queue>(module, "Queue")
      .def_static("create", [](Group& group) { return Queue::create(group.shared_from_this()); })
      .def(
          "run",
          [](Queue& queue, nb::callable task, bool is_inline) {
            queue.group()->refuse_forked_child();
            const AtCallSite site(queue.group()->recorder());
            std::optional<CallRecorder::Waiting> waiting;  // Its calls are only part of a task.
            if (!is_inline) waiting.emplace(queue.group()->recorder());
            return result_of(*queue.group(), task, [&](const auto& body) {
              queue.run(body, is_inline ? Kind::Inline : Kind::Task);
            });
          },
          "task"_a, "inline"_a = false)
      .def("submit",
           [](Queue& queue, nb::callable task) {
             const AtCallSite site(queue.group()->recorder());
             auto body = as_body(queue.group(), task);
             return submit_to(queue, [&] { return queue.submit(std::move(body), Kind::Task); });
           })
      .def(
          "drain",
          [](Queue& queue, bool closing) {
            if (queue.group()->inherited_by_fork()) return;
            if (closing) queue.group()->deadlock_detector().enable();
            if (queue.is_idle()) return;
            const AtCallSite site(queue.group()->recorder());
            const WithoutGil released;
            queue.drain();
          },
          "closing"_a = false)
      .def_prop_ro(
          "is_idle",
          [](Queue& queue) { return queue.group()->inherited_by_fork() || queue.is_idle(); })
      .def_prop_ro("is_running_here",
                   [](Queue& queue) {
                     return !queue.group()->inherited_by_fork() && queue.is_running_here();
                   })
      .def("attempt",
           [](Queue& queue, nb::callable issue, nb::callable keep_place) {
             const Queue::Attempt attempt(queue);
             try {
               return issue();
             } catch (nb::python_error& error) {
               if (!attempt.has_place()) keep_place(error.value());
               throw;
             }
           })
      .def("set_delay", [](Queue& queue, double seconds) { queue.set_delay(Seconds(seconds)); })
      .def("mark_rest_of_callback_late", &Queue::mark_rest_of_callback_late);
}

void bind_engine(nb::module_& module) {
  nb::class_<Engine>(module, "Engine")
      .def_static("create",
                  [](Group& group) { return make_fork_safe<Engine>(group.shared_from_this()); })
      .def_prop_ro("queue", [](Engine& engine) { return engine.queue(); })
      .def("refuse_if_unusable", &Engine::refuse_if_unusable)
      .def("run", nb::overload_cast<Call&, Backend&>(&Engine::run), ReleaseGil())
      .def("submit",
           [](Engine& engine, Call call, Backend& backend) {
             return submit_to(*engine.queue(),
                              [&] { return engine.submit(std::move(call), backend); });
           })
      .def(
          "run_body",
          [](Engine& engine, const Call& call, std::string_view backend, nb::callable body,
             bool is_inline) {
            const AtCallSite site(engine.group()->recorder());
            const Call routed = call_on(call, backend);
            return result_of(*engine.group(), body, [&](const auto& run) {
              engine.run(routed, run, is_inline ? Kind::Inline : Kind::Python);
            });
          },
          "call"_a, "backend"_a, "body"_a, "inline"_a = false)
      .def("submit_body",
           [](Engine& engine, const Call& call, std::string_view backend, nb::callable body) {
             auto run = as_body(engine.group(), body);
             return submit_to(*engine.queue(), [&] {
               return engine.submit(call_on(call, backend), std::move(run));
             });
           })
      .def("perform", &Engine::perform, ReleaseGil())
      .def("check_library_calls", &Engine::check_library_calls)
      .def("reject",
           [](Engine& engine, std::string_view op) { engine.reject(parse<Op>(kOpNames, op)); })
      .def_static("rejections_here", &Engine::rejections_here)
      .def("is_idle", &Engine::is_idle, ReleaseGil())
      .def(
          "close",
          [](Engine& engine, nb::handle before_leaving) {
            const std::function<void()> callback = as_callback(before_leaving);
            const WithoutGil released;
            engine.close(callback);
          },
          "before_leaving"_a = nb::none());
}

std::atomic<bool> polls_ended = false;
PyObject* count_threads;  // those that Python has started, which leaves out the main one and ours

// `poll` returns the seconds until its next call, or None.
void add_poll(nb::callable poll) {
  ProgressThread::with_gil().add([kept = keep_alive(poll)]() -> std::optional<Seconds> {
    if (polls_ended) return std::nullopt;
    const HoldingGil gil;
    const InternalCode internal;
    try {
      const auto pause = nb::cast<std::optional<double>>(object_in(kept)());
      return pause ? std::optional(Seconds(*pause)) : std::nullopt;
    } catch (nb::python_error& error) {
      if (!in_background_thread()) rethrow_from_python(error);
      error.discard_as_unraisable(object_in(kept));
      return std::nullopt;
    }
  });
}

// Python ends a thread that asks for the GIL during its shutdown by unwinding it, which our frames
// would not survive. So they leave Python first. One that is stuck, in a callback or in a library,
// sleeps for good if it comes back too late, as Python 3.14 would have it do.
void leave_python() {
  constexpr Seconds kLongestWait{1}, kPause{100e-6};
  while (WorkerPool::instance().has_essential_jobs()) {
    std::this_thread::sleep_for(kPause);
    check_signals();
  }
  polls_ended = true;
  const auto passed = std::make_shared<std::atomic<bool>>(false);
  ProgressThread::with_gil().add([passed] { return *passed = true, std::nullopt; });
  const Deadline deadline(kLongestWait);
  while (!(*passed && WorkerPool::instance().is_idle()) && !deadline.passed()) {
    std::this_thread::sleep_for(kPause);
  }
  if (!deadline.passed()) return;
  static const std::terminate_handler usual = std::set_terminate([] {
    while (in_background_thread() && !Py_IsInitialized()) pause();
    usual();
  });
}

bool python_has_threads() {
  if (polls_ended) return true;
  const HoldingGil gil;
  return nb::cast<int>(nb::handle(count_threads)()) > 0;
}

void bind_threads(nb::module_& module) {
  count_threads = nb::object(nb::module_::import_("_thread").attr("_count")).release().ptr();
  program_has_threads = python_has_threads;
  module.def("in_background_thread", in_background_thread);
  module.def("run_on_worker",
             [](nb::callable job) { WorkerPool::instance().post(as_callback(job)); });
  module.def("run_before_exit",
             [](nb::callable job) { WorkerPool::instance().post_essential(as_callback(job)); });
  module.def("prepare_workers", [](nb::callable set_up) {
    WorkerPool::instance().prepare_workers(as_callback(set_up));
  });
  module.def("leave_python", leave_python, ReleaseGil());
  module.def("add_poll", add_poll);
  module.def("poll_here", [] { ProgressThread::with_gil().poll_here(); }, ReleaseGil());
}

}  // namespace

std::vector<Transfer> as_transfers(Messages sends, Messages receives) {
  std::vector<Transfer> transfers;
  for (Messages* messages : {&receives, &sends}) {
    for (auto& [buffer, peer, tag] : *messages) {
      transfers.push_back(
          {messages == &sends, peer.value_or(Transfer::kAnyPeer), tag, std::move(buffer)});
    }
  }
  return transfers;
}

void bind_runtime(nb::module_& module) {
  bind_request(module);
  bind_queue(module);
  nb::class_<Backend>(module, "Backend")
      .def("post",
           [](Backend& backend, Messages sends, Messages receives, bool async) {
             std::vector<Transfer> transfers = as_transfers(std::move(sends), std::move(receives));
             WithoutGil released;
             return backend.post(std::move(transfers), async);
           })
      .def("counters_by_op", counters_by_op)
      .def("count", [](Backend& backend, std::string_view op, size_t bytes) {
        backend.count(parse<Op>(kOpNames, op), bytes);
      });
  bind_engine(module);
  bind_threads(module);
}

}  // namespace mixcomm
