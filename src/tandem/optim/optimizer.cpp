#include "tandem/optim/optimizer.h"

#include <algorithm>
#include <cfloat>

#include "tandem/optim/factories.h"
#include "tandem/optim/parameter_state.h"

namespace tandem::optim {

bool is_flat(const OptimizerOptions& options) {
  return options.name == OptimizerOptions::Name::kAdamW && options.bits == 32;
}

bool ShardingConfig::is_flat_sharded(const OptimizerOptions& options) const {
  return sharded && is_flat(options);
}

void Optimizer::step(int64_t step_number, double lr, double gradient_scale) {
  if (options_.clip_value > 0) {
    const double limit = std::min<double>(options_.clip_value / gradient_scale, FLT_MAX);
    parameters_.gradient().clamp_(-limit, limit);
  }
  apply(step_number, lr, gradient_scale);
}

std::unique_ptr<Optimizer> create_optimizer(const OptimizerOptions& options,
                                            const ops::Parameters& parameters,
                                            const ShardingConfig& sharding) {
  return (is_flat(options) ? create_flat_adamw : create_per_tensor_optimizer)(options, parameters,
                                                                              sharding);
}

int64_t compute_state_bytes(const OptimizerOptions& options, const ops::Parameters& parameters) {
  int64_t bytes = 0;
  for (const ops::Parameter& parameter : parameters)
    bytes += compute_moment_bytes(options, parameter);
  return bytes;
}

int64_t estimate_rank_bytes(const OptimizerOptions& options, const ops::Parameters& parameters,
                            const ShardingConfig& sharding) {
  return (is_flat(options) ? estimate_flat_adamw_bytes : estimate_per_tensor_bytes)(
      options, parameters, sharding);
}

}  // namespace tandem::optim
