// What the backends that are written in Python need from the core.
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "kernels/kernels.h"
#include "python/python.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

// Always writable, since libraries ask for that even of what they only read.
nb::object view_of(const std::byte* data, size_t bytes) {
  static char nothing;
  char* start = bytes ? reinterpret_cast<char*>(const_cast<std::byte*>(data)) : &nothing;
  nb::object view = nb::steal(PyMemoryView_FromMemory(start, bytes, PyBUF_WRITE));
  if (!view.is_valid()) throw nb::python_error();
  return view;
}

// Hands each collective to an adapter in Python.
class PythonBackend final : public Backend {
 public:
  PythonBackend(BackendId id, std::shared_ptr<Group> group, nb::handle adapter)
      : Backend(id), group_(std::move(group)), adapter_(keep_alive(adapter)) {}

  void run(const FlatCall& flat) override {
    const Call& call = flat.call;
    in_python([&] {
      const nb::object out = call.out ? view_of(flat.out, call.out->bytes()) : nb::none();
      const nb::object in = call.in ? view_of(flat.in, call.in->bytes()) : nb::none();
      object_in(plan_for(call))(out, in);
    });
  }

  bool works_in_place(Op) const override { return false; }
  bool is_idle() override {
    return with_gil(
        [&] { return !adapter_ || nb::cast<bool>(object_in(adapter_).attr("is_idle")()); });
  }
  void stop_receiving() override {
    in_python([&] { object_in(adapter_).attr("stop_receiving")(); });
  }
  void flush() override {
    in_python([&] { object_in(adapter_).attr("flush")(); });
  }
  void stop() override {
    with_gil([&] {
      plans_.clear();
      object_in(std::exchange(adapter_, {})).attr("stop")();
    });
  }

 private:
  static constexpr size_t kMostPlans = 1024;

  // A failure counts as seen by the program once it has been raised in Python, and `close` would
  // then keep quiet about it. So the adapter raises a CommError of its own, in place of the
  // group's.
  template <class Body>
  void in_python(const Body& body) {
    try {
      with_gil(body);
    } catch (const Failed&) {
      group_->check();
      throw;
    }
  }

  // The adapter works out once how to make a kind of call. Counts are too various to keep.
  std::shared_ptr<void> plan_for(const Call& call) {
    Signature kind = call.signature;
    kind.number = 0;
    const std::string key(reinterpret_cast<const char*>(&kind), sizeof kind);
    const bool keep = call.counts.empty();
    if (const auto found = plans_.find(key); keep && found != plans_.end()) return found->second;
    auto plan = keep_alive(object_in(adapter_).attr("plan")(Call(call)));
    if (plans_.size() >= kMostPlans) plans_.clear();
    if (keep) plans_.emplace(key, plan);
    return plan;
  }

  const std::shared_ptr<Group> group_;
  std::shared_ptr<void> adapter_;
  std::unordered_map<std::string, std::shared_ptr<void>> plans_;
};

// A buffer's bytes in one piece, for a send or a receive.
struct Staged {
  Buffer buffer;
  Flat flat;
};

void reduce_locally(nb::handle out, nb::handle x, int parts, const std::string& dtype,
                    uint32_t itemsize, std::string_view op) {
  const Py_buffer *to = PyMemoryView_GET_BUFFER(out.ptr()),
                  *from = PyMemoryView_GET_BUFFER(x.ptr());
  const Reducer reducer = kernels().find_reducer(DType(dtype, itemsize).scalar(),
                                                 parse<Reduction>(kReductionNames, op));
  if (!PyMemoryView_Check(out.ptr()) || !PyMemoryView_Check(x.ptr()) || !reducer ||
      from->len != to->len * parts) {
    throw nb::value_error("these memoryviews cannot be reduced");
  }
  std::vector<const std::byte*> sources;
  for (int i = 0; i < parts; ++i)
    sources.push_back(static_cast<std::byte*>(from->buf) + i * to->len);
  WithoutGil released;
  reducer({sources.data(), parts, static_cast<size_t>(to->len), static_cast<std::byte*>(to->buf)});
}

}  // namespace

void bind_libraries(nb::module_& module) {
  module.def("adopt_library", [](Engine& engine, std::string_view name, nb::handle adapter) {
    std::shared_ptr<Backend> backend = make_fork_safe<PythonBackend>(
        parse<BackendId>(kBackendNames, name), engine.group(), adapter);
    engine.adopt(backend);
    return backend;
  });
  module.def("reduce_locally", reduce_locally);

  nb::class_<Staged>(module, "Staged")
      .def_static("to_send",
                  [](const Buffer& buffer, bool copy) {
                    return Staged{buffer, Flat::for_reading(buffer, copy)};
                  })
      .def_static("to_receive",
                  [](const Buffer& buffer) { return Staged{buffer, Flat::for_writing(buffer)}; })
      .def("view",
           [](const Staged& staged) { return view_of(staged.flat.data(), staged.buffer.bytes()); })
      .def("write_back", [](const Staged& staged) { staged.flat.write_back(staged.buffer); });
}

}  // namespace mixcomm
