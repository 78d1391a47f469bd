// The optimizers' fused passes over memory.
#include "tandem/ops/optimizer/update.h"

#include <cmath>

#include "tandem/ops/ops.h"
#include "tandem/ops/optimizer/update_reference.h"
#include "tandem/ops/pointers.h"
#include "tandem/ops/reference.h"

namespace tandem::ops {
namespace {

using Rule = kernels::OptimizerStep::Rule;

kernels::Backend* select_rule_backend(const Tensor& like, Rule rule, const Moment& moment = {}) {
  return select_backend(
      like.device(), kernels::OptimizerStep{to_kernel_type(like), rule, moment.scales.defined()});
}

// In float32 the compute copy aliases the master weights.
void* get_compute_copy_pointer(const Tensor& compute) {
  return compute.scalar_type() != at::kFloat ? get_pointer(compute) : nullptr;
}

kernels::Weights to_kernel_arrays(const Weights& weights) {
  return {to_kernel_type(weights.compute),
          weights.master.size(0),
          weights.master.size(1),
          get_float_pointer(weights.master),
          get_compute_copy_pointer(weights.compute),
          get_float_pointer(weights.gradient)};
}

kernels::Moment to_kernel_arrays(const Moment& moment) {
  return {get_pointer(moment.values), get_float_pointer(moment.scales)};
}

// `run` writes kernels::SquaredNorms.
Norms compute_norms(const Weights& weights,
                    const std::function<void(kernels::SquaredNorms*)>& run) {
  const Tensor sums = weights.master.new_empty({2}, at::kDouble);
  run(static_cast<kernels::SquaredNorms*>(get_pointer(sums)));
  sums.sqrt_();
  return {sums[0], sums[1]};
}

kernels::DeviceScalar to_device_scalar(const Tensor& scalar, const Weights& weights) {
  const auto* value = scalar.const_data_ptr<double>();
  return scalar.device() == weights.master.device() ? kernels::DeviceScalar{.pointer = value}
                                                    : kernels::DeviceScalar{.value = *value};
}

}  // namespace

Tensor sum_squares(const Tensor& values) {
  kernels::Backend* fused = select_rule_backend(values, Rule::kFlatAdamW);
  if (fused == nullptr) return reference::sum_squares(values);
  Tensor sum = values.new_empty({}, at::kDouble);
  fused->sum_squares(get_float_pointer(values), values.numel(), sum.data_ptr<double>());
  return sum;
}

void adamw(const AdamWState& state, const AdamWStep& step) {
  kernels::Backend* fused = select_rule_backend(state.compute, Rule::kFlatAdamW);
  if (fused == nullptr) {
    reference::adamw(state, step);
    return;
  }
  const auto to_float = [](double value) { return static_cast<float>(value); };
  fused->adamw({.type = to_kernel_type(state.compute),
                .size = state.master.numel(),
                .master = get_float_pointer(state.master),
                .compute = get_compute_copy_pointer(state.compute),
                .gradient = get_float_pointer(state.gradient),
                .first_moment = get_float_pointer(state.first_moment),
                .second_moment = get_float_pointer(state.second_moment),
                .gradient_scale = to_float(step.gradient_scale),
                .lr = to_float(step.lr),
                .beta1 = to_float(step.beta1),
                .beta2 = to_float(step.beta2),
                .eps = to_float(step.eps),
                .weight_decay = to_float(step.weight_decay),
                .one_minus_beta1 = to_float(1 - step.beta1),
                .one_minus_beta2 = to_float(1 - step.beta2),
                .bias_correction1 = to_float(1 - std::pow(step.beta1, step.step)),
                .bias_correction2 = to_float(1 - std::pow(step.beta2, step.step))});
}

Norms compute_adam_update(const Weights& weights, const Moment& first, const Moment& second,
                          const AdamUpdate& op) {
  kernels::Backend* fused = select_rule_backend(weights.compute, Rule::kAdam, first);
  if (fused == nullptr) return reference::compute_adam_update(weights, first, second, op);
  return compute_norms(weights, [&](kernels::SquaredNorms* sums) {
    fused->compute_adam_update(to_kernel_arrays(weights), to_kernel_arrays(first),
                               to_kernel_arrays(second), op, sums);
  });
}

Norms compute_factored_update(const Weights& weights, const Tensor& row_moment,
                              const Tensor& column_moment, const FactoredUpdate& op) {
  kernels::Backend* fused = select_rule_backend(weights.compute, Rule::kFactored);
  if (fused == nullptr)
    return reference::compute_factored_update(weights, row_moment, column_moment, op);
  return compute_norms(weights, [&](kernels::SquaredNorms* sums) {
    fused->compute_factored_update(to_kernel_arrays(weights), get_float_pointer(row_moment),
                                   get_float_pointer(column_moment), op, sums);
  });
}

Norms compute_momentum_update(const Weights& weights, const Moment& first,
                              const MomentumUpdate& op) {
  kernels::Backend* fused = select_rule_backend(weights.compute, Rule::kMomentum, first);
  if (fused == nullptr) return reference::compute_momentum_update(weights, first, op);
  return compute_norms(weights, [&](kernels::SquaredNorms* sums) {
    fused->compute_momentum_update(to_kernel_arrays(weights), to_kernel_arrays(first), op, sums);
  });
}

void apply_update(const Weights& weights, const Tensor& decay_factor, const Tensor& step_size) {
  kernels::Backend* fused = select_rule_backend(weights.compute, Rule::kAdam);
  if (fused == nullptr) {
    reference::apply_update(weights, decay_factor, step_size);
    return;
  }
  fused->apply_update(to_kernel_arrays(weights), to_device_scalar(decay_factor, weights),
                      to_device_scalar(step_size, weights));
}

}  // namespace tandem::ops
