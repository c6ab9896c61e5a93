// Checking a call's arguments and choosing its backend, in Python, costs several times as much as
// a small collective. Both depend only on a few properties of the arguments, so they are done
// once: a call that looks the same again goes straight to the engine, with no Python frame.
//
// The wrapper that does this also sees to it that a collective which raises has taken its place
// in the order, whatever has gone wrong on the way.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string_view.h>
#include <structmember.h>

#include <unordered_map>
#include <variant>

#include "core/hash.h"
#include "python/tensors.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

// A program whose sizes never repeat must not grow the table without bound.
constexpr size_t kMostPlans = 4096;

// Wraps a method of the Communicator whose first `tensors` arguments are (), (x) or (out, x).
struct Method {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* function;
  PyObject* dict;
  size_t tensors;
  std::optional<Op> collective;
};

// All that a decision may depend on.
struct Key {
  struct Tensor {
    size_t count = SIZE_MAX;  // stays so for None
    DType dtype;
    bool readonly = false;
    bool operator==(const Tensor&) const = default;
  };
  // The keywords' names, then the other arguments, all compared by value.
  using Words = std::array<PyObject*, 6>;

  const Method* method;
  std::array<Tensor, 2> tensors;
  Words words{};
  size_t hash;

  bool operator==(const Key& other) const {
    return hash == other.hash && method == other.method && tensors == other.tensors &&
           std::ranges::equal(words, other.words, [](PyObject* a, PyObject* b) {
             return a == b || (a && b && PyObject_RichCompareBool(a, b, Py_EQ) == 1);
           });
  }
};

// What the arguments of a call turned out to mean. The engine keeps the backends alive.
struct Plan {
  struct Collective {
    Signature signature;
    bool writes, reads;
    nb::handle work_class;  // for an asynchronous call
  };
  struct Message {
    bool sending;
    int peer, tag;
  };

  Backend* backend;
  std::variant<Collective, Message> what;
};

// What a Python method returns in place of its result.
struct Planned {
  Plan plan;
  nb::object result;
};

class PlanCache {
 public:
  explicit PlanCache(Engine& engine) : engine_(engine.shared_from_this()) {}

  Engine& engine() const { return *engine_; }

  void insert(const Key& key, const Plan& plan) {
    if (plans_.size() >= kMostPlans) plans_.clear();
    Entry entry{plan, {}};
    for (PyObject* word : key.words) entry.words.push_back(nb::borrow(word));
    plans_.emplace(key, std::move(entry));
  }

  // Returns the call's result, or null if it has no plan. `arguments` begin with `self`.
  nb::object run(const Key& key, Call& call, PyObject* const* arguments) {
    const auto found = plans_.find(key);
    if (found == plans_.end()) return {};
    // A copy, since another thread may change the table once the GIL is released.
    const Plan plan = found->second.plan;
    if (const auto* collective = std::get_if<Plan::Collective>(&plan.what)) {
      call.signature = collective->signature;
      if (!collective->writes) call.out.reset();
      if (!collective->reads) call.in.reset();
      if (!collective->work_class) return run(*plan.backend, call);
      const auto request = submit(*plan.backend, call, {arguments + 1, key.method->tensors});
      return collective->work_class(request, nb::handle(arguments[0]));
    }
    // A library may go on using the memory of a transfer that has failed.
    if (plan.backend->is_library()) call.in->owner = keep_alive(arguments[1]);
    return run(std::get<Plan::Message>(plan.what), *plan.backend, call);
  }

 private:
  struct Entry {
    Plan plan;
    std::vector<nb::object> words;  // keeps the key's alive
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept { return key.hash; }
  };

  std::shared_ptr<Request> submit(Backend& backend, Call& call,
                                  std::span<PyObject* const> tensors) {
    if (call.out) call.out->owner = keep_memory_alive(tensors.front());
    if (call.in) {
      const bool is_out = call.out && tensors.size() == 1;
      call.in->owner = is_out ? call.out->owner : keep_memory_alive(tensors.back());
    }
    return submit_to(*engine_->queue(), [&] { return engine_->submit(std::move(call), backend); });
  }

  nb::object run(Backend& backend, Call& call) {
    {
      WithoutGil released;
      engine_->run(call, backend);
    }
    return nb::none();
  }

  nb::object run(const Plan::Message& plan, Backend& backend, Call& call) {
    std::optional<int> sender;
    {
      WithoutGil released;
      std::vector<Transfer> transfers;
      transfers.push_back({plan.sending, plan.peer, plan.tag, std::move(*call.in)});
      const std::shared_ptr<Request> request = backend.post(std::move(transfers), false);
      request->wait();
      sender = request->source();
    }
    if (backend.is_library()) release_dropped_objects();
    return nb::cast(sender);
  }

  std::shared_ptr<Engine> engine_;
  std::unordered_map<Key, Entry, Hash> plans_;
};

// Fills `key`, and `call`'s buffers. False if the arguments are not all of the plainest kinds.
bool read_arguments(std::span<PyObject* const> arguments, PyObject* keywords, Key& key,
                    Call& call) {
  const size_t tensors = key.method->tensors;
  const auto words = arguments.subspan(tensors);
  if (words.size() >= key.words.size()) return false;
  key.words[0] = keywords;
  key.hash = reinterpret_cast<uintptr_t>(key.method);
  for (size_t i = 0; PyObject* word : words) {
    key.words[++i] = word;
    if (word == Py_None || PyBool_Check(word)) continue;
    if (!PyUnicode_CheckExact(word) && !PyLong_CheckExact(word)) return false;
    key.hash = mix(key.hash, PyObject_Hash(word));
  }
  for (size_t i = 0; i < tensors; ++i) {
    if (arguments[i] == Py_None) continue;
    Buffer& buffer = (i == 0 ? call.out : call.in).emplace();
    if (!read_plain_tensor(arguments[i], buffer)) return false;
    key.tensors[i] = {buffer.count, buffer.dtype, buffer.readonly};
    key.hash = mix(key.hash, buffer.count * 16 + static_cast<size_t>(buffer.dtype.scalar()));
  }
  if (tensors == 1) call.in = call.out;
  return true;
}

PyObject* cache_name = nullptr;

// A collective has raised the current Python error without taking its place in the order.
void keep_place(Engine& engine, Op op) {
  nb::python_error error;
  if (error.matches(PyExc_Exception)) {
    engine.reject(op);
  } else if (!engine.group()->inherited_by_fork()) {
    engine.group()->abort("was interrupted as it began " + name_in(kOpNames, op));
  }
  error.restore();
}

nb::object run_or_plan(const Method& method, PlanCache& cache, PyObject* const* arguments,
                       size_t flags, PyObject* keywords) {
  const size_t positional = PyVectorcall_NARGS(flags);
  const size_t all = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  Key key;
  key.method = &method;
  Call call;
  const bool plain =
      positional > method.tensors && read_arguments({arguments + 1, all - 1}, keywords, key, call);
  if (nb::object result = plain ? cache.run(key, call, arguments) : nb::object()) return result;

  nb::object result = nb::steal(PyObject_Vectorcall(method.function, arguments, flags, keywords));
  if (!result || !nb::isinstance<Planned>(result)) return result;
  const Planned& planned = nb::cast<const Planned&>(result);
  if (plain) cache.insert(key, planned.plan);
  return planned.result;
}

PyObject* call_method(PyObject* self, PyObject* const* arguments, size_t flags,
                      PyObject* keywords) {
  const Method& method = *reinterpret_cast<Method*>(self);
  const nb::object attribute = PyVectorcall_NARGS(flags) > 0
                                   ? nb::getattr(arguments[0], cache_name, nb::none())
                                   : nb::none();
  PlanCache* cache = nullptr;
  if (!nb::try_cast(attribute, cache, false) || !cache) {
    PyErr_SetString(PyExc_TypeError, "this method needs a Communicator as its first argument");
    return nullptr;
  }
  const Queue::Attempt attempt(*cache->engine().queue());
  PyObject* result;
  try {
    result = run_or_plan(method, *cache, arguments, flags, keywords).release().ptr();
  } catch (...) {
    result = raise_in_python(std::current_exception());
  }
  if (!result && method.collective && !attempt.has_place()) {
    keep_place(cache->engine(), *method.collective);
  }
  return result;
}

PyObject* bind_method(PyObject* self, PyObject* instance, PyObject*) {
  return instance ? PyMethod_New(self, instance) : Py_NewRef(self);
}

// Its instances live as long as the class that holds them, so it has no deallocator.
PyTypeObject* make_method_type() {
  static PyMemberDef members[] = {
      {"__vectorcalloffset__", T_PYSSIZET, offsetof(Method, vectorcall), READONLY, nullptr},
      {"__dictoffset__", T_PYSSIZET, offsetof(Method, dict), READONLY, nullptr},
      {}};
  static PyGetSetDef attributes[] = {
      {"__dict__", PyObject_GenericGetDict, nullptr, nullptr, nullptr}, {}};
  PyType_Slot slots[] = {{Py_tp_members, members},
                         {Py_tp_getset, attributes},
                         {Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                         {Py_tp_descr_get, reinterpret_cast<void*>(bind_method)},
                         {}};
  PyType_Spec spec{"mixcomm._core.Method", sizeof(Method), 0,
                   Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR |
                       Py_TPFLAGS_IMMUTABLETYPE | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                   slots};
  PyObject* type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  return reinterpret_cast<PyTypeObject*>(type);
}

}  // namespace

void bind_plan_cache(nb::module_& module) {
  using namespace nb::literals;
  cache_name = PyUnicode_InternFromString("_plan_cache");
  nb::class_<PlanCache>(module, "PlanCache").def(nb::init<Engine&>());
  nb::class_<Planned>(module, "Plan")
      .def_static(
          "collective",
          [](const Call& call, Backend& backend, nb::object work) -> nb::object {
            if (!call.counts.empty()) return work;
            const Plan::Collective what{call.signature, call.out.has_value(), call.in.has_value(),
                                        work.is_none() ? nb::handle() : work.type()};
            return nb::cast(Planned{{&backend, what}, work});
          },
          "call"_a, "backend"_a, "work"_a = nb::none())
      .def_static(
          "message",
          [](bool sending, std::optional<int> peer, int tag, Backend& backend,
             std::optional<int> sender) {
            const Plan::Message what{sending, peer.value_or(Transfer::kAnyPeer), tag};
            return Planned{{&backend, what}, nb::cast(sender)};
          },
          "sending"_a, "peer"_a.none(), "tag"_a, "backend"_a, "sender"_a.none());

  module.def(
      "with_plan_cache",
      [type = make_method_type()](nb::callable function, size_t tensors,
                                  std::optional<std::string_view> collective) {
        nb::object object = nb::steal(PyType_GenericAlloc(type, 0));
        if (!object.is_valid()) throw nb::python_error();
        auto* method = reinterpret_cast<Method*>(object.ptr());
        method->vectorcall = call_method;
        method->function = function.release().ptr();
        method->tensors = tensors;
        new (&method->collective) std::optional<Op>();
        if (collective) method->collective = parse<Op>(kOpNames, *collective);
        return object;
      },
      "function"_a, "tensors"_a, "collective"_a.none());
}

}  // namespace mixcomm
