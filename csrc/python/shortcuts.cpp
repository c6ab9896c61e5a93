// Checking a call's arguments and choosing its backend, in Python, costs several times as much as
// a small collective. Both depend only on a few properties of the arguments, so they are done
// once, and a call that looks the same again goes straight to the engine.
#include <unordered_map>

#include "core/hash.h"
#include "python/tensors.h"
#include "runtime/engine.h"

namespace mixcomm {
namespace {

// A program whose sizes never repeat must not grow the table without bound.
constexpr size_t kMostEntries = 4096;

// All that a decision may depend on. Its objects are compared by value.
struct Key {
  struct Tensor {
    size_t count = SIZE_MAX;  // stays so for None
    DType dtype;
    bool readonly = false;
    bool operator==(const Tensor&) const = default;
  };

  Tensor out, x;
  // The op's name, the reduction, the root and the backend: each a string, an integer or None.
  std::array<PyObject*, 4> words;
  size_t hash;

  bool operator==(const Key& other) const {
    return out == other.out && x == other.x &&
           std::ranges::equal(words, other.words, [](PyObject* a, PyObject* b) {
             return a == b || PyObject_RichCompareBool(a, b, Py_EQ) == 1;
           });
  }
};

// The arguments of one call: op, out, x, reduction, root, backend.
class Arguments {
 public:
  // False if they are not of the plain kinds that a key can describe.
  bool read(PyObject* const* arguments) {
    if (!read_tensor(arguments[1], out, key.out)) return false;
    if (arguments[2] == arguments[1]) {
      x = out;
      key.x = key.out;
    } else if (!read_tensor(arguments[2], x, key.x)) {
      return false;
    }
    key.words = {arguments[0], arguments[3], arguments[4], arguments[5]};
    key.hash = mix(mix(key.out.count, key.x.count), static_cast<uint64_t>(x.dtype.scalar()));
    for (PyObject* word : key.words) {
      if (word == Py_None) continue;
      if (!PyUnicode_CheckExact(word) && !PyLong_CheckExact(word)) return false;
      key.hash = mix(key.hash, PyObject_Hash(word));
    }
    return true;
  }

  Key key;
  Buffer out, x;

 private:
  static bool read_tensor(PyObject* object, Buffer& buffer, Key::Tensor& tensor) {
    if (object == Py_None) return true;
    if (!read_plain_tensor(object, buffer)) return false;
    tensor = {buffer.count, buffer.dtype, buffer.readonly};
    return true;
  }
};

class Shortcuts {
 public:
  explicit Shortcuts(Engine& engine) : engine_(engine.shared_from_this()) {}

  // Records that `arguments` were found to mean `call` on `backend`.
  void learn(const nb::tuple& arguments, const Call& call, Backend& backend) {
    Arguments read;
    if (arguments.size() != kArgumentCount || !call.counts.empty()) return;
    if (!read.read(&PyTuple_GET_ITEM(arguments.ptr(), 0))) return;
    if (plans_.size() >= kMostEntries) plans_.clear();
    Plan plan{call.signature, call.out.has_value(), call.in.has_value(), &backend, {}};
    std::ranges::transform(read.key.words, plan.words.begin(),
                           [](PyObject* word) { return nb::borrow(word); });
    plans_.emplace(read.key, std::move(plan));
  }

  // Runs the call if one like it has been learnt, and returns whether it did.
  bool run(nb::handle op, nb::handle out, nb::handle x, nb::handle reduction, nb::handle root,
           nb::handle backend) {
    PyObject* const objects[kArgumentCount] = {op.ptr(),        out.ptr(),  x.ptr(),
                                               reduction.ptr(), root.ptr(), backend.ptr()};
    Arguments arguments;
    if (!arguments.read(objects)) return false;
    const auto found = plans_.find(arguments.key);
    if (found == plans_.end()) return false;

    const Plan& plan = found->second;
    Call call{plan.signature, {}, {}, {}, {}};
    if (plan.writes_out) call.out = std::move(arguments.out);
    if (plan.reads_x) call.in = std::move(arguments.x);
    Backend& chosen = *plan.backend;
    nb::gil_scoped_release released;
    engine_->run(call, chosen);
    return true;
  }

 private:
  static constexpr size_t kArgumentCount = 6;

  struct Plan {
    Signature signature;
    bool writes_out, reads_x;
    Backend* backend;                 // the engine keeps it alive
    std::array<nb::object, 4> words;  // keeps the key's alive
  };
  struct Hash {
    size_t operator()(const Key& key) const noexcept { return key.hash; }
  };

  std::shared_ptr<Engine> engine_;
  std::unordered_map<Key, Plan, Hash> plans_;
};

}  // namespace

void bind_shortcuts(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<Shortcuts>(module, "Shortcuts")
      .def(nb::init<Engine&>())
      .def("learn", &Shortcuts::learn)
      .def("run", &Shortcuts::run, any, any, any, any, any, any);
}

}  // namespace mixcomm
