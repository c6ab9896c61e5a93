// The bindings of kernels/adam.h. Its structs come as tuples, with a dtype's name for a scalar.
#include "kernels/adam.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <list>

#include "python/arrays.h"

namespace mixcomm {
namespace {

using GradientTuple = std::tuple<nb::handle, std::string_view, float, float>;
using MomentsTuple = std::tuple<nb::handle, nb::handle, float, bool>;
using WeightsTuple = std::tuple<nb::handle, std::string_view, nb::handle, float, float>;

// The arrays of one pass, which must all be as long as its `values`.
class Operands {
 public:
  explicit Operands(nb::handle values) : values_(values, PyBUF_WRITABLE) {}

  std::span<float> values() const {
    return {reinterpret_cast<float*>(values_.data()), values_.size() / sizeof(float)};
  }

  float* floats(nb::handle array) { return reinterpret_cast<float*>(hold(array, sizeof(float))); }

  Gradient gradient(const GradientTuple& tuple) {
    const auto& [array, name, scale, factor] = tuple;
    const DType dtype = float_named(name);
    return {hold(array, dtype.size()), dtype.scalar(), scale, factor};
  }

  Moments moments(const MomentsTuple& tuple) {
    const auto& [momentum, variance, eps, eps_inside_sqrt] = tuple;
    return {floats(momentum), floats(variance), eps, eps_inside_sqrt};
  }

  Weights weights(nb::handle tuple) {
    if (tuple.is_none()) return {};
    const auto [array, name, remainder, rate, decay] = nb::cast<WeightsTuple>(tuple);
    const DType dtype = float_named(name);
    return {hold(array, dtype.size()), dtype.scalar(),
            dtype.size() < sizeof(float) ? floats(remainder) : nullptr, rate, decay};
  }

  std::span<const int64_t> blocks(nb::handle array) {
    const Memory& memory = held_.emplace_back(array, PyBUF_SIMPLE);
    const std::span indices(reinterpret_cast<const int64_t*>(memory.data()),
                            memory.size() / sizeof(int64_t));
    for (const size_t index : indices)
      require(index < values().size() / kAdamBlock, "a block is out of range");
    return indices;
  }

 private:
  std::byte* hold(nb::handle array, size_t item_size) {
    const Memory& memory = held_.emplace_back(array, PyBUF_WRITABLE);
    require(memory.size() == values().size() * item_size, "the arrays differ in length");
    return memory.data();
  }

  const Memory values_;
  std::list<Memory> held_;
};

template <class Kernel, class... Args>
auto run(Kernel AdamKernels::* kernel, Args... args) {
  WithoutGil released;
  return (adam_kernels().*kernel)(args...);
}

double sum_squares(nb::handle values, const GradientTuple& gradient) {
  Operands of(values);
  return run(&AdamKernels::sum_squares, of.gradient(gradient), of.values().size());
}

double copy_gradient(nb::handle values, const GradientTuple& gradient) {
  Operands of(values);
  return run(&AdamKernels::copy_gradient, of.gradient(gradient), of.values());
}

double local_update(nb::handle values, const GradientTuple& gradient, const MomentsTuple& moments,
                    float beta1, float limit) {
  Operands of(values);
  return run(&AdamKernels::local_update, of.gradient(gradient), of.moments(moments), beta1, limit,
             of.values());
}

void exact_step(nb::handle values, const MomentsTuple& moments, double alpha1, double alpha2,
                nb::handle weights) {
  Operands of(values);
  run(&AdamKernels::exact_step, of.values(), of.moments(moments), alpha1, alpha2,
      of.weights(weights));
}

void frozen_step(nb::handle values, const MomentsTuple& moments, nb::handle weights) {
  Operands of(values);
  run(&AdamKernels::frozen_step, of.values(), of.moments(moments), of.weights(weights));
}

void descend(nb::handle values, nb::handle weights) {
  Operands of(values);
  run(&AdamKernels::descend, of.values(), of.weights(weights));
}

void find_first_gradients(nb::handle values, nb::handle variance, nb::handle blocks_array,
                          nb::handle found_array) {
  Operands of(values);
  const std::span blocks = of.blocks(blocks_array);
  const Memory found(found_array, PyBUF_WRITABLE);
  require(found.size() == blocks.size(), "the arrays differ in length");
  run(&AdamKernels::find_first_gradients, of.values().data(), of.floats(variance), blocks,
      reinterpret_cast<uint8_t*>(found.data()));
}

void mask_unused(nb::handle values, nb::handle variance, nb::handle blocks) {
  Operands of(values);
  run(&AdamKernels::mask_unused, of.values().data(), of.floats(variance), of.blocks(blocks));
}

}  // namespace

void bind_adam(nb::module_& module) {
  using namespace nb::literals;
  module.def("adam_sum_squares", sum_squares);
  module.def("adam_copy_gradient", copy_gradient);
  module.def("adam_local_update", local_update);
  module.def("adam_exact_step", exact_step, "values"_a, "moments"_a, "alpha1"_a, "alpha2"_a,
             "weights"_a.none());
  module.def("adam_frozen_step", frozen_step, "values"_a, "moments"_a, "weights"_a.none());
  module.def("adam_descend", descend, "values"_a, "weights"_a.none());
  module.def("adam_find_first_gradients", find_first_gradients);
  module.def("adam_mask_unused", mask_unused);
}

}  // namespace mixcomm
