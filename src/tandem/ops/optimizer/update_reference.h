// The reference implementations of the ops in update.h, in ATen: the fallback, and the oracle for
// the fused kernels.
#pragma once

#include "tandem/ops/optimizer/update.h"

namespace tandem::ops::reference {

Norms compute_adam_update(const Weights& weights, const Moment& first, const Moment& second,
                          const AdamUpdate& op);
Norms compute_factored_update(const Weights& weights, const Tensor& row_moment,
                              const Tensor& column_moment, const FactoredUpdate& op);
Norms compute_momentum_update(const Weights& weights, const Moment& first,
                              const MomentumUpdate& op);
void apply_update(const Weights& weights, const Tensor& decay_factor, const Tensor& step_size);

}  // namespace tandem::ops::reference
