// Checking a call's arguments and choosing its backend, in Python, costs several times as much as
// a small collective. Both depend only on a few properties of the arguments, so they are done
// once: a call that looks the same again goes straight to the engine, with no Python frame.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <structmember.h>

#include <unordered_map>
#include <variant>

#include "core/hash.h"
#include "native/native.h"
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
    return method == other.method && tensors == other.tensors &&
           std::ranges::equal(words, other.words, [](PyObject* a, PyObject* b) {
             return a == b || (a && b && PyObject_RichCompareBool(a, b, Py_EQ) == 1);
           });
  }
};

// The call whose Python method is running on this thread, if it could be repeated.
thread_local const Key* undecided = nullptr;

class PlanCache {
 public:
  explicit PlanCache(Engine& engine) : engine_(engine.shared_from_this()) {}

  // The running method's arguments mean this collective.
  void learn(const Call& call, Backend& backend) {
    if (!call.counts.empty()) return;
    remember(Collective{call.signature, call.out.has_value(), call.in.has_value(), &backend});
  }

  // The running method's arguments mean this send or receive.
  void learn_transfer(bool sending, std::optional<int> peer, int tag, Native& native) {
    remember(Message{sending, peer.value_or(Transfer::kAnyPeer), tag, &native});
  }

  void reject(Op op) { engine_->reject(op); }

  // Returns the call's result, or null if no call like it has been learnt.
  nb::object repeat(const Key& key, Call& call) {
    const auto found = plans_.find(key);
    if (found == plans_.end()) return {};
    // A copy, since another thread may change the table once the GIL is released.
    const auto plan = found->second.what;
    return std::visit([&](const auto& what) { return run(what, call); }, plan);
  }

 private:
  // The engine keeps the backends alive.
  struct Collective {
    Signature signature;
    bool writes, reads;
    Backend* backend;
  };
  struct Message {
    bool sending;
    int peer, tag;
    Native* native;
  };
  struct Plan {
    std::variant<Collective, Message> what;
    std::vector<nb::object> words;  // keeps the key's alive
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept { return key.hash; }
  };

  void remember(std::variant<Collective, Message> what) {
    const Key* key = std::exchange(undecided, nullptr);
    if (!key) return;
    if (plans_.size() >= kMostPlans) plans_.clear();
    Plan plan{what, {}};
    for (PyObject* word : key->words) plan.words.push_back(nb::borrow(word));
    plans_.emplace(*key, std::move(plan));
  }

  nb::object run(const Collective& plan, Call& call) {
    call.signature = plan.signature;
    if (!plan.writes) call.out.reset();
    if (!plan.reads) call.in.reset();
    {
      WithoutGil released;
      engine_->run(call, *plan.backend);
    }
    return nb::none();
  }

  nb::object run(const Message& plan, Call& call) {
    std::optional<int> sender;
    {
      WithoutGil released;
      P2pProgress::Batch batch;
      batch.push_back({plan.sending, plan.peer, plan.tag, std::move(*call.in), {}});
      const std::shared_ptr<Work> work = plan.native->post(std::move(batch), false);
      work->wait(std::nullopt);
      sender = work->sender();
    }
    return nb::cast(sender);
  }

  std::shared_ptr<Engine> engine_;
  std::unordered_map<Key, Plan, Hash> plans_;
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
    if (word == Py_None || word == Py_False) continue;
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

PyObject* table_name = nullptr;

// An error with no traceback yet means that the arguments did not fit the method's parameters.
// The method has then not run, and so has not kept the call's place in the order.
void keep_place_if_unbound(PyObject* communicator, Op op) {
  nb::python_error error;
  PlanCache* shortcuts = nullptr;
  if (!error.traceback().is_valid() &&
      nb::try_cast(nb::getattr(communicator, table_name, nb::none()), shortcuts) && shortcuts) {
    shortcuts->reject(op);
  }
  error.restore();
}

PyObject* call_method(PyObject* self, PyObject* const* arguments, size_t flags,
                      PyObject* keywords) {
  const auto* method = reinterpret_cast<Method*>(self);
  const size_t positional = PyVectorcall_NARGS(flags);
  const size_t all = positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0);
  Key key;
  key.method = method;
  Call call;
  const bool plain =
      positional > method->tensors && read_arguments({arguments + 1, all - 1}, keywords, key, call);
  try {
    if (plain) {
      const nb::object table = nb::getattr(arguments[0], table_name);
      nb::object result = nb::cast<PlanCache&>(table, false).repeat(key, call);
      if (result.is_valid()) return result.release().ptr();
    }
  } catch (...) {
    return raise_in_python(std::current_exception());
  }
  const Key* outer = std::exchange(undecided, plain ? &key : nullptr);
  PyObject* result = PyObject_Vectorcall(method->function, arguments, flags, keywords);
  undecided = outer;
  if (!result && method->collective && positional > 0)
    keep_place_if_unbound(arguments[0], *method->collective);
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
  table_name = PyUnicode_InternFromString("_plan_cache");
  nb::class_<PlanCache>(module, "PlanCache")
      .def(nb::init<Engine&>())
      .def("learn", &PlanCache::learn)
      .def("learn_transfer", &PlanCache::learn_transfer, "sending"_a, "peer"_a.none(), "tag"_a,
           "native"_a);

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
