#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <unordered_map>

#include "core/call.h"
#include "core/hash.h"
#include "kernels/kernels.h"
#include "python/tensors.h"

namespace mixcomm {
namespace {

using namespace nb::literals;

void make_call(Call* self, std::string_view op, std::optional<Buffer> out, std::optional<Buffer> in,
               uint64_t count, std::string_view reduction, int root, std::vector<size_t> counts,
               std::vector<size_t> recv_counts) {
  if (out && in && out->device != in->device) {
    throw nb::value_error("out and x are on different devices");
  }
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
      Call{signature, std::move(out), std::move(in), std::move(counts), std::move(recv_counts), {}};
}

// Deals `tensors` into all_reduce calls of one dtype and device each. `check(index)` describes a
// tensor that is not of the plainest kind, or raises if it cannot be reduced.
std::vector<Call> fuse(nb::list tensors, std::string_view op, size_t bucket_bytes,
                       nb::callable check) {
  const auto reduction = parse<Reduction>(kReductionNames, op);
  std::vector<Call> calls;
  std::vector<size_t> open;  // the calls that may take more
  std::unordered_map<const std::byte*, size_t> index_at;
  uint64_t digest = 1;
  for (size_t index = 0; index < tensors.size(); ++index) {
    const nb::object tensor = tensors[index];
    Buffer buffer;
    if (read_plain_tensor(tensor.ptr(), buffer) && !buffer.readonly &&
        kernels().find_reducer(buffer.dtype.scalar(), reduction)) {
      buffer.owner = keep_alive(tensor);
    } else {
      buffer = nb::cast<Buffer>(check(index));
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

// Null for an uneven all_to_all, which has no size that all ranks know.
std::optional<size_t> bytes_of(const Call& call) {
  const Signature& signature = call.signature;
  if (signature.op == Op::AllToAll && !call.counts.empty()) return std::nullopt;
  return signature.count * signature.dtype.size();
}

}  // namespace

void bind_calls(nb::module_& module) {
  nb::class_<Call>(module, "Call")
      .def("__init__", make_call, "op"_a, "out"_a = nb::none(), "x"_a = nb::none(), "count"_a = 0,
           "reduction"_a = "none", "root"_a = Signature::kNoRoot,
           "counts"_a = std::vector<size_t>(), "recv_counts"_a = std::vector<size_t>())
      .def_static("fuse", fuse)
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
