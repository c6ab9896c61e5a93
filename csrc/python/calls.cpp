#include "python/calls.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "core/hash.h"
#include "kernels/kernels.h"
#include "python/tensors.h"

namespace mixcomm {
namespace {

using namespace nb::literals;

void make_call(Call* self, std::string_view op, std::optional<Buffer> out, std::optional<Buffer> in,
               std::string_view reduction, int root) {
  if (out && in && out->dtype != in->dtype) {
    throw nb::type_error(
        ("out has dtype " + out->dtype.name() + ", but x has " + in->dtype.name()).c_str());
  }
  if (out && in && out->device != in->device) {
    throw nb::value_error("out and x are on different devices");
  }
  const Signature signature{.dtype = out  ? out->dtype
                                     : in ? in->dtype
                                          : DType(),
                            .root = root,
                            .op = parse<Op>(kOpNames, op),
                            .reduction = parse<Reduction>(kReductionNames, reduction)};
  new (self) Call{signature, std::move(out), std::move(in), {}, {}, {}};
}

// Negative and huge values come out as huge ones.
std::vector<size_t> integers_in(nb::handle counts, const char* name, size_t expected) {
  std::vector<size_t> values;
  Buffer tensor;
  if (read_plain_tensor(counts.ptr(), tensor) && tensor.dtype.scalar() == Scalar::Int64 &&
      nb::cast<int>(counts.attr("ndim")) == 1) {
    values.resize(tensor.count);
    tensor.pack(reinterpret_cast<std::byte*>(values.data()));
    return values;
  }
  values.reserve(expected);
  try {
    for (const nb::handle count : counts) {
      values.push_back(PyNumber_AsSsize_t(count.ptr(), nullptr));
      if (values.back() == SIZE_MAX && PyErr_Occurred()) throw nb::python_error();
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
    throw nb::type_error(
        nb::str("{} must be a sequence of integers, not {!r}").format(name, counts).c_str());
  }
  return values;
}

std::vector<size_t> read_counts(nb::handle counts, const char* name, size_t ranks) {
  constexpr size_t kMostElements = size_t{1} << 56;
  if (counts.is_none()) return {};
  std::vector<size_t> values = integers_in(counts, name, ranks);
  if (values.size() != ranks) {
    throw nb::value_error(
        nb::str("{} has {} entries for {} ranks").format(name, values.size(), ranks).c_str());
  }
  for (size_t total = 0; const size_t count : values) {
    if (count < kMostElements && (total += count) < kMostElements) continue;
    throw nb::value_error(
        nb::str("{}={} holds a negative or impossibly large count").format(name, counts).c_str());
  }
  return values;
}

// Null for an uneven all_to_all, which has no size that all ranks know.
std::optional<size_t> bytes_of(const Call& call) {
  const Signature& signature = call.signature;
  if (signature.op == Op::AllToAll && !call.counts.empty()) return std::nullopt;
  return signature.count * signature.dtype.size();
}

}  // namespace

void set_sizes(Call& call, const Group& group, nb::handle counts, nb::handle recv_counts) {
  const char* name = call.signature.op == Op::AllToAll ? "send_counts" : "counts";
  call.counts = read_counts(counts, name, group.size());
  call.recv_counts = read_counts(recv_counts, "recv_counts", group.size());
  call.set_sizes(group.rank(), group.size());
}

bool clobbers_input(const Call& call, const Group& group) {
  return call.out && call.in && call.in->overlaps(*call.out) &&
         (call.signature.op == Op::AllToAll || !call.is_in_place(group.rank(), group.size()));
}

std::vector<Call> fuse(nb::handle tensors, Reduction reduction, size_t bucket_bytes,
                       const std::function<std::optional<Buffer>(size_t)>& check) {
  std::vector<Call> calls;
  std::vector<size_t> open;  // the calls that may take more
  std::unordered_map<const std::byte*, size_t> index_at;
  uint64_t digest = 1;
  for (size_t index = 0; index < nb::len(tensors); ++index) {
    const nb::object tensor = tensors[index];
    Buffer buffer;
    if (read_plain_tensor(tensor.ptr(), buffer) && !buffer.readonly &&
        kernels().find_reducer(buffer.dtype.scalar(), reduction)) {
      buffer.owner = keep_memory_alive(tensor);
    } else if (std::optional<Buffer> checked = check(index)) {
      buffer = std::move(*checked);
    } else {
      return {};
    }
    if (buffer.count > 0 && !index_at.emplace(buffer.data, index).second) {
      throw nb::value_error(("tensors " + std::to_string(index_at[buffer.data]) + " and " +
                             std::to_string(index) + " share memory: list each once")
                                .c_str());
    }
    digest = mix(mix(digest, buffer.count), static_cast<uint64_t>(buffer.dtype.scalar()));

    auto slot = std::ranges::find_if(open, [&](size_t call) {
      const Buffer& first = calls[call].fused.front();
      return first.dtype == buffer.dtype && first.device == buffer.device;
    });
    // A tensor that fills half a bucket gains too little from company to be worth copying.
    const bool alone = buffer.bytes() >= bucket_bytes / 2;
    size_t call = calls.size();
    if (!alone && slot != open.end() &&
        (calls[*slot].signature.count + buffer.count) * buffer.dtype.size() <= bucket_bytes) {
      call = *slot;
    } else {
      calls.emplace_back().signature = {
          .dtype = buffer.dtype, .op = Op::AllReduce, .reduction = reduction};
      if (!alone) (slot == open.end() ? open.emplace_back() : *slot) = call;
    }
    calls[call].signature.count += buffer.count;
    calls[call].fused.push_back(std::move(buffer));
  }
  for (Call& call : calls) {
    // Of the whole list, so that the first call already shows any difference between ranks.
    call.signature.counts_digest = digest | 1;
    if (call.fused.size() > 1) continue;
    call.in = call.out = std::move(call.fused.front());
    call.fused.clear();
  }
  return calls;
}

void bind_calls(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def("__init__", make_call, "op"_a, "out"_a = nb::none(), "x"_a = nb::none(),
           "reduction"_a = "none", "root"_a = Signature::kNoRoot)
      .def("set_sizes", set_sizes, "group"_a, "counts"_a.none(), "recv_counts"_a.none())
      .def("clobbers_input", clobbers_input)
      .def_static(
          "fuse",
          [](nb::list tensors, std::string_view op, size_t bucket_bytes, nb::callable check) {
            return fuse(tensors, parse<Reduction>(kReductionNames, op), bucket_bytes,
                        [&](size_t index) { return nb::cast<Buffer>(check(index)); });
          })
      .def(
          "with_buffers",
          [](const Call& call, std::optional<Buffer> out, std::optional<Buffer> in) {
            return Call{call.signature, out, in, call.counts, call.recv_counts, {}};
          },
          "out"_a.none(), "x"_a.none())
      .def_prop_ro("op", [](const Call& call) { return name_in(kOpNames, call.signature.op); })
      .def_prop_ro(
          "reduction",
          [](const Call& call) { return name_in(kReductionNames, call.signature.reduction); })
      .def_prop_ro("dtype", [](const Call& call) { return call.signature.dtype.name(); })
      .def_prop_ro("itemsize", [](const Call& call) { return call.signature.dtype.size(); })
      .def_prop_ro("root", [](const Call& call) { return call.signature.root; })
      .def_prop_ro("nbytes", bytes_of)
      .def_prop_ro("device", &Call::device)
      .def_prop_ro("out", [](const Call& call) { return call.out; })
      .def_prop_ro("x", [](const Call& call) { return call.in; })
      .def_prop_ro("fused", [](const Call& call) { return call.fused; })
      .def_ro("counts", &Call::counts)
      .def_ro("recv_counts", &Call::recv_counts);
}

}  // namespace mixcomm
