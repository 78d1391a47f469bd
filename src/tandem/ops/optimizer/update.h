// The ops of the per-tensor optimizers. Each `compute_*_update` updates the moments from g =
// gradient * gradient_scale, and overwrites the gradient with the update, which `apply_update` then
// applies to the weights. None synchronizes with the GPU.
#pragma once

#include "tandem/kernels/update.h"
#include "tandem/ops/parameter.h"

namespace tandem::ops {

using kernels::AdamUpdate;
using kernels::FactoredUpdate;
using kernels::MomentumUpdate;

// One tensor's views into the flat buffers, each [rows, columns].
struct Weights {
  Tensor master, compute, gradient;
};

// Flat float32 values, or bytes with a scale for each block, in the format of kernels/update.h.
struct Moment {
  Tensor values, scales;
};

// Float64 scalars, on the CPU or on the weights' device.
struct Norms {
  Tensor update, weights;
};

// first / (sqrt(second / bias_correction2) + eps) + weight_decay * weights, from the moments before
// their 8-bit quantization.
Norms compute_adam_update(const Weights& weights, const Moment& first, const Moment& second,
                          const AdamUpdate& op);

// g / sqrt(row_moment * column_moment / mean(row_moment)), where the moments are moving averages of
// the row and column means of g^2 + eps. For a single row this equals the unfactored update.
Norms compute_factored_update(const Weights& weights, const Tensor& row_moment,
                              const Tensor& column_moment, const FactoredUpdate& op);

// Nesterov momentum: (1 - momentum) * g + momentum * first.
Norms compute_momentum_update(const Weights& weights, const Moment& first,
                              const MomentumUpdate& op);

// Moves the singular values of the update, whose Frobenius norm is `norm`, close to 1 with Muon's
// five Newton-Schulz iterations. They run in bfloat16 if that is the compute dtype, and otherwise
// in float32.
void orthogonalize(const Weights& weights, const Tensor& norm);

// weights = decay_factor * weights - step_size * update, for two float64 scalars. Zeroes the
// gradient and refreshes the compute copy.
void apply_update(const Weights& weights, const Tensor& decay_factor, const Tensor& step_size);

}  // namespace tandem::ops
