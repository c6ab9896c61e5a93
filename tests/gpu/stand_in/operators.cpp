// Replaces torch's CUDA kernels with its CPU kernels, which run on the stream.
//
// An operator is first tried on zeros, which tells the shapes of its outputs. What is then queued
// knows only addresses, as a kernel does. So memory that is freed too soon, or used on another
// stream without waiting, gives wrong values here as it would on a GPU.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_native.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/library.h>

#include <set>
#include <shared_mutex>

#include "runtime.h"

namespace {

using at::Tensor;
using c10::IValue;
using c10::OperatorHandle;
using Stack = std::vector<IValue>;

// These need no kernel, and neither do views.
const std::set<std::string> kWithoutKernel = {
    "aten::empty",         "aten::empty_strided",       "aten::resize_",
    "aten::set_",          "aten::is_set_to",           "aten::_efficientzerotensor",
    "aten::record_stream", "aten::_local_scalar_dense",
};

// Keeps the process from tearing torch down under a running kernel.
auto& exiting = *new std::shared_mutex;

// The value, with `replace(tensor)` for each tensor in it.
IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& replace) {
  if (value.isTensor() && value.toTensor().defined()) return replace(value.toTensor());
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const IValue& item : value.toListRef()) list.push_back(map_tensors(item, replace));
  return list;
}

Stack map_tensors(Stack values, const std::function<Tensor(const Tensor&)>& replace) {
  for (IValue& value : values) value = map_tensors(value, replace);
  return values;
}

std::vector<Tensor> tensors_in(const auto& values) {
  std::vector<Tensor> found;
  map_tensors(values, [&](const Tensor& x) { return found.emplace_back(x); });
  return found;
}

bool is_written(const c10::Argument& argument) {
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// A CPU tensor on the memory of a GPU tensor, which does not keep that memory allocated.
Tensor alias_of(const Tensor& x) {
  const Tensor alias = at::from_blob(x.data_ptr(), x.sizes(), x.strides(), x.scalar_type());
  alias._set_conj(x.is_conj());
  alias._set_neg(x.is_neg());
  return alias;
}

// A CPU tensor with the layout of a GPU tensor, and either its values or zeros.
Tensor model_of(const Tensor& x, bool with_values) {
  const Tensor model = at::empty_strided(x.sizes(), x.strides(), x.scalar_type());
  const size_t bytes = model.storage().nbytes();
  with_values ? memcpy(model.data_ptr(), x.data_ptr(), bytes) : memset(model.data_ptr(), 0, bytes);
  return model;
}

Stack call_on_cpu(const OperatorHandle& op, Stack stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.callBoxed(stack);
  return stack;
}

void enqueue(stand_in::Task kernel) {
  C10_CUDA_CHECK(stand_in::enqueue(c10::cuda::getCurrentCUDAStream(), [kernel = std::move(kernel)] {
    const std::shared_lock lock(exiting);
    const c10::InferenceMode any_tensor_may_be_written;
    kernel();  // An exception ends the process, as good as a failed assertion on a GPU does.
  }));
}

c10::Device device_of(const OperatorHandle& op, const Stack& arguments) {
  std::optional<c10::Device> device;
  const bool takes_cpu_indices = op.schema().name().find("index") != std::string::npos;
  for (const Tensor& x : tensors_in(arguments)) {
    if (x.is_cpu() && (x.dim() == 0 || takes_cpu_indices)) continue;
    TORCH_CHECK(x.device() == device.value_or(x.device()), op.schema().name(),
                " expected all tensors to be on the same device");
    device = x.device();
  }
  return device.value_or(c10::Device(c10::kCUDA, c10::cuda::current_device()));
}

// A generator for one call, which follows from the GPU's generator and advances it.
at::Generator cpu_generator(const IValue& given, c10::Device device) {
  at::Generator gpu =
      given.isNone() ? at::globalContext().defaultGenerator(device) : given.toGenerator();
  gpu.set_offset(gpu.get_offset() + 4);
  return at::detail::createCPUGenerator(gpu.current_seed() * 1000003 + gpu.get_offset());
}

// Whether the host needs the values: for the result, for its shape, or to keep random numbers in
// the order of the calls.
bool must_run_at_once(const OperatorHandle& op, const Stack& arguments) {
  if (op.schema().name() == "aten::index") {
    return std::ranges::any_of(tensors_in(arguments[1]),
                               [](const Tensor& index) { return index.element_size() == 1; });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
         op.hasTag(at::Tag::nondeterministic_seeded);
}

void run_operator(const OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Stack arguments = torch::jit::pop(*stack, schema.arguments().size());
  const c10::Device device = device_of(op, arguments);
  const c10::cuda::CUDAGuard on_device(device);
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isDevice()) arguments[i] = c10::Device(c10::kCPU);
    if (schema.arguments()[i].name() == "generator") {
      arguments[i] = cpu_generator(arguments[i], device);
    }
  }

  Stack models, results;
  const auto try_on_models = [&](bool with_values) {
    models = map_tensors(
        arguments, [&](const Tensor& x) { return x.is_cuda() ? model_of(x, with_values) : x; });
    results = call_on_cpu(op, models);
  };
  bool at_once = must_run_at_once(op, arguments);
  try {
    if (!at_once) try_on_models(false);
  } catch (const c10::Error&) {
    at_once = true;  // The zeros may be to blame, as in a division of integers.
  }
  if (at_once) {
    c10::cuda::getCurrentCUDAStream().synchronize();
    try_on_models(true);
  }

  // The GPU tensor that each written model stands for.
  std::map<const c10::TensorImpl*, Tensor> written;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(schema.arguments()[i])) continue;
    const std::vector<Tensor> outs = tensors_in(arguments[i]), made = tensors_in(models[i]);
    for (size_t j = 0; j < outs.size(); ++j) {
      if (outs[j].sizes() != made[j].sizes()) outs[j].resize_(made[j].sizes());
      if (at_once) alias_of(outs[j]).copy_(made[j]);
      written[made[j].unsafeGetTensorImpl()] = outs[j];
    }
  }
  const Stack outputs = map_tensors(results, [&](const Tensor& made) {
    if (written.contains(made.unsafeGetTensorImpl())) return written[made.unsafeGetTensorImpl()];
    const Tensor out =
        at::empty_strided(made.sizes(), made.strides(), made.options().device(device));
    if (at_once) alias_of(out).copy_(made);
    return out;
  });
  stack->insert(stack->end(), outputs.begin(), outputs.end());
  if (at_once) return;

  // One alias for each tensor, since some operators ask whether two arguments are the same.
  std::map<const c10::TensorImpl*, Tensor> aliases;
  const auto for_kernel = [&](const Tensor& x) {
    if (x.is_cpu()) return x.unsafeGetTensorImpl()->is_wrapped_number() ? x : x.clone();
    return aliases.try_emplace(x.unsafeGetTensorImpl(), alias_of(x)).first->second;
  };
  enqueue([op, inputs = map_tensors(arguments, for_kernel),
           outs = tensors_in(map_tensors(outputs, for_kernel))] {
    const std::vector<Tensor> made = tensors_in(call_on_cpu(op, inputs));
    for (size_t i = 0; i < outs.size(); ++i) {
      if (!outs[i].is_same(made.at(i))) outs[i].copy_(made[i]);
    }
  });
}

// torch's own code serves for copies that leave a GPU, and for those that are one cudaMemcpyAsync.
Tensor& copy(Tensor& to, const Tensor& from, bool non_blocking) {
  const bool is_plain = to.dtype() == from.dtype() && to.sizes() == from.sizes() &&
                        to.is_contiguous() && from.is_contiguous() &&
                        to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg();
  if (to.device() != from.device() || is_plain) return at::native::copy_(to, from, non_blocking);
  const c10::cuda::CUDAGuard on_device(to.device());
  enqueue([to = alias_of(to), from = alias_of(from).expand(to.sizes())] { to.copy_(from); });
  return to;
}

bool needs_replacing(const OperatorHandle& op) {
  const auto is_view = [](const c10::Argument& out) {
    return out.alias_info() && !is_written(out);
  };
  return op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) &&
         op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU) &&
         !kWithoutKernel.contains(op.schema().name()) &&
         std::ranges::none_of(op.schema().returns(), is_view);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  IgnoreWarnings of_overriding;
  const c10::WarningUtils::WarningHandlerGuard quiet(&of_overriding);
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto op = c10::Dispatcher::singleton().findSchema(name);
    if (op && name.getNamespace() == "aten" && needs_replacing(*op)) {
      library.impl(toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<run_operator>());
    }
  }
  library.impl("copy_", copy);
  std::atexit([] { exiting.lock(); });
}
