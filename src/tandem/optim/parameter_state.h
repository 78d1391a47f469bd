// The optimizer state of one tensor: a parameter, or one part of a fused parameter.
#pragma once

#include <vector>

#include "tandem/ops/optimizer/update.h"
#include "tandem/optim/optimizer.h"

namespace tandem::optim {

struct ParameterState {
  OptimizerOptions::Name rule;
  double weight_decay;
  ops::Weights weights;  // a vector is one row
  // Only the moments that `rule` uses are defined.
  ops::Moment first, second;
  at::Tensor row_moment, column_moment;
};

// Splits `full_weights` into the parameter's fused parts, and adds its zeroed moments to `state`.
std::vector<ParameterState> make_parameter_states(const OptimizerOptions& options,
                                                  const ops::Parameter& parameter,
                                                  const ops::Weights& full_weights,
                                                  Optimizer::State& state);

// The size of those moments.
int64_t compute_moment_bytes(const OptimizerOptions& options, const ops::Parameter& parameter);

}  // namespace tandem::optim
