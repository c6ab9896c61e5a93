#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/hash.h"
#include "python/python.h"
#include "runtime/engine.h"
#include "runtime/native.h"

namespace mixcomm {
namespace {

using namespace nb::literals;
using ReleaseGil = nb::call_guard<nb::gil_scoped_release>;

void make_call(Call* self, std::string_view op, std::optional<Buffer> out, std::optional<Buffer> in,
               uint64_t count, std::string_view reduction, int root, std::vector<size_t> counts,
               std::vector<size_t> recv_counts) {
  Signature signature{.count = count,
                      .dtype = out  ? out->dtype
                               : in ? in->dtype
                                    : DType(),
                      .root = root,
                      .op = parse<Op>(kOpNames, op),
                      .reduction = parse<Reduction>(kReductionNames, reduction)};
  if (!counts.empty()) {
    // The counts of an all_to_all differ from rank to rank.
    signature.counts_digest = signature.op == Op::AllToAll ? 1 : hash_of(counts) | 1;
  }
  new (self)
      Call{signature, std::move(out), std::move(in), std::move(counts), std::move(recv_counts)};
}

nb::dict tallies(const Backend& backend) {
  nb::dict result;
  for (size_t op = 0; op < std::size(kOpNames); ++op) {
    const Backend::Tally& tally = backend.tally(static_cast<Op>(op));
    if (tally.calls == 0) continue;
    result[nb::cast(kOpNames[op])] = nb::make_tuple(tally.calls.load(), tally.bytes.load());
  }
  return result;
}

// Each is a buffer, a peer (None for any) and a tag.
using Messages = std::vector<std::tuple<Buffer, std::optional<int>, int>>;

std::shared_ptr<Work> post(Native& native, Messages sends, Messages receives, bool unattended) {
  Courier::Batch batch;
  for (const Messages* messages : {&receives, &sends}) {
    for (const auto& [buffer, peer, tag] : *messages) {
      batch.push_back({messages == &sends, peer.value_or(Transfer::kAnyPeer), tag, buffer, {}});
    }
  }
  nb::gil_scoped_release released;
  return native.post(std::move(batch), unattended);
}

bool wait(Work& work, std::optional<double> seconds) {
  bool completed;
  {
    nb::gil_scoped_release released;
    completed = work.wait(seconds ? std::optional(Seconds(*seconds)) : std::nullopt);
  }
  release_dropped_objects();
  return completed;
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def("__init__", make_call, "op"_a, "out"_a = nb::none(), "x"_a = nb::none(), "count"_a = 0,
           "reduction"_a = "none", "root"_a = Signature::kNoRoot,
           "counts"_a = std::vector<size_t>(), "recv_counts"_a = std::vector<size_t>());

  nb::class_<Work>(module, "Work")
      .def("is_completed", &Work::is_completed, ReleaseGil())
      .def("wait", wait, "timeout"_a = nb::none())
      .def("sender", &Work::sender);

  nb::class_<Backend>(module, "Backend").def("tallies", tallies);

  nb::class_<Native, Backend>(module, "Native")
      .def_static("bytes_for", Native::bytes_for)
      .def_static("map",
                  [](Engine& engine, int fd, bool crowded) {
                    auto native = make_fork_safe<Native>(engine.group(), fd, crowded);
                    engine.adopt(native);
                    return native;
                  })
      .def("post", post);

  nb::class_<Engine>(module, "Engine")
      .def_static("create",
                  [](Group& group) { return make_fork_safe<Engine>(group.shared_from_this()); })
      .def("run", &Engine::run, ReleaseGil())
      .def("submit",
           [](Engine& engine, const Call& call, Backend& backend) {
             release_dropped_objects();
             return engine.submit(call, backend);
           })
      .def("run_set_up",
           [](Engine& engine, std::string_view name, nb::callable body) {
             const Op op = parse<Op>(kOpNames, name);
             nb::object result;
             {
               nb::gil_scoped_release released;
               engine.run_set_up(op, [&] {
                 nb::gil_scoped_acquire gil;
                 result = body();
               });
             }
             return result;
           })
      .def("reject",
           [](Engine& engine, std::string_view op) { engine.reject(parse<Op>(kOpNames, op)); })
      .def("is_idle", &Engine::is_idle)
      .def("close", &Engine::close, ReleaseGil());
}

}  // namespace mixcomm
