// Checking a call's arguments and choosing its backend, in Python, costs several times as much as
// a small collective. Both depend only on a few properties of the arguments, so they are done
// once: a call that looks the same again goes straight to the engine, with no Python frame. Sizes
// and counts are not among those properties, since they may change at every step.
//
// The wrapper that does this also sees to it that a collective which raises has taken its place
// in the order, whatever has gone wrong on the way.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <structmember.h>

#include <unordered_map>

#include "core/hash.h"
#include "python/call_sites.h"
#include "python/plans.h"
#include "python/tensors.h"

namespace mixcomm {
namespace {

// A program whose tags never repeat must not grow the table without bound.
constexpr size_t kMostPlans = 4096;

// Wraps a method of the Communicator whose first `tensors` arguments are tensors, or lists.
struct Method {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* function;
  PyObject* dict;
  size_t tensors;
  bool takes_lists;
  std::optional<Op> collective;
};

// All that a decision may depend on.
struct Key {
  struct Tensor {
    std::optional<Scalar> scalar;  // none for None
    bool readonly = false;
    int device = -1;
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

class PlanCache {
 public:
  explicit PlanCache(Engine& engine) : engine_(engine.shared_from_this()) {}

  Engine& engine() const { return *engine_; }

  void insert(const Key& key, std::shared_ptr<const Plan> plan) {
    if (plans_.size() >= kMostPlans) plans_.clear();
    const auto [entry, is_new] = plans_.try_emplace(key);
    entry->second.plan = std::move(plan);
    if (!is_new) return;
    for (PyObject* word : key.words) entry->second.words.push_back(nb::borrow(word));
  }

  // Returns the call's result, or null if it has no plan that fits.
  nb::object run(const Key& key, Operands& operands) {
    const auto found = plans_.find(key);
    if (found == plans_.end()) return {};
    // A copy, since another thread may change the table once the GIL is released.
    const std::shared_ptr<const Plan> plan = found->second.plan;
    return plan->run(*engine_, operands);
  }

 private:
  struct Entry {
    std::shared_ptr<const Plan> plan;
    std::vector<nb::object> words;  // keeps the key's alive
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept { return key.hash; }
  };

  std::shared_ptr<Engine> engine_;
  std::unordered_map<Key, Entry, Hash> plans_;
};

// Interned, as the keywords in a program's source are.
struct {
  PyObject *plan_cache, *counts, *send_counts, *recv_counts;
} names;

// These two fill `key` and `operands`. False if the arguments are not all of the plainest kinds.
bool read_words(std::span<PyObject* const> words, PyObject* keywords, Key& key,
                Operands& operands) {
  if (words.size() >= key.words.size()) return false;
  const size_t unnamed = words.size() - (keywords ? PyTuple_Size(keywords) : 0);
  key.words[0] = keywords;
  for (size_t i = 0; i < words.size(); ++i) {
    PyObject*& word = key.words[i + 1] = words[i];
    if (word == Py_None || PyBool_Check(word)) continue;
    PyObject* name = i < unnamed ? nullptr : PyTuple_GetItem(keywords, i - unnamed);
    if (PyUnicode_CheckExact(word) || PyLong_CheckExact(word)) {
      key.hash = mix(key.hash, PyObject_Hash(word));
    } else if (!PyMapping_Check(word)) {
      return false;  // What has no subscript may be an iterator, which can be read only once.
    } else if (name == names.counts || name == names.send_counts) {
      operands.counts = std::exchange(word, Py_Ellipsis);
    } else if (name == names.recv_counts) {
      operands.recv_counts = std::exchange(word, Py_Ellipsis);
    } else {
      return false;
    }
  }
  return true;
}

bool read_tensors(Key& key, Operands& operands) {
  const auto tensors = operands.tensors;
  if (key.method->takes_lists) return std::ranges::all_of(tensors, is_list_or_tuple);
  Call& call = operands.call;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (tensors[i] == Py_None) continue;
    Buffer& buffer = (i == 0 ? call.out : call.in).emplace();
    if (!read_plain_tensor_anywhere(tensors[i], buffer)) return false;
    key.tensors[i] = {buffer.dtype.scalar(), buffer.readonly, buffer.device};
    key.hash = mix(key.hash, static_cast<size_t>(buffer.dtype.scalar()));
  }
  if (tensors.size() == 1) call.in = call.out;
  return true;
}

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
  const size_t all = positional + (keywords ? PyTuple_Size(keywords) : 0);
  Key key;
  key.method = &method;
  key.hash = reinterpret_cast<uintptr_t>(&method);
  Operands operands;
  operands.communicator = arguments[0];
  operands.tensors = {arguments + 1, method.tensors};
  const bool plain =
      positional > method.tensors &&
      read_words({arguments + 1 + method.tensors, arguments + all}, keywords, key, operands) &&
      read_tensors(key, operands);
  if (nb::object result = plain ? cache.run(key, operands) : nb::object()) return result;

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
                                   ? nb::getattr(arguments[0], names.plan_cache, nb::none())
                                   : nb::none();
  PlanCache* cache = nullptr;
  if (!nb::try_cast(attribute, cache, false) || !cache) {
    PyErr_SetString(PyExc_TypeError, "this method needs a Communicator as its first argument");
    return nullptr;
  }
  const Queue::Attempt attempt(*cache->engine().queue());
  PyObject* result;
  try {
    const AtCallSite site(cache->engine().group()->recorder());
    result = run_or_plan(method, *cache, arguments, flags, keywords).release().ptr();
  } catch (...) {
    result = raise_in_python(std::current_exception());
  }
  if (!result && method.collective && !attempt.has_place()) {
    keep_place(cache->engine(), *method.collective);
  }
  return result;
}

PyObject* bound_method;  // types.MethodType

PyObject* bind_method(PyObject* self, PyObject* instance, PyObject*) {
  PyObject* const arguments[] = {self, instance};
  return instance ? PyObject_Vectorcall(bound_method, arguments, 2, nullptr) : Py_NewRef(self);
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
  names = {PyUnicode_InternFromString("_plan_cache"), PyUnicode_InternFromString("counts"),
           PyUnicode_InternFromString("send_counts"), PyUnicode_InternFromString("recv_counts")};
  bound_method = nb::object(nb::module_::import_("types").attr("MethodType")).release().ptr();
  nb::class_<PlanCache>(module, "PlanCache").def(nb::init<Engine&>());
  module.def(
      "with_plan_cache",
      [type = make_method_type()](nb::callable function, size_t tensors, bool takes_lists,
                                  std::optional<std::string_view> collective) {
        nb::object object = nb::steal(PyType_GenericAlloc(type, 0));
        if (!object.is_valid()) throw nb::python_error();
        auto* method = reinterpret_cast<Method*>(object.ptr());
        method->vectorcall = call_method;
        method->function = function.release().ptr();
        method->tensors = tensors;
        method->takes_lists = takes_lists;
        new (&method->collective) std::optional<Op>();
        if (collective) method->collective = parse<Op>(kOpNames, *collective);
        return object;
      },
      "function"_a, "tensors"_a, "takes_lists"_a, "collective"_a.none());
}

}  // namespace mixcomm
