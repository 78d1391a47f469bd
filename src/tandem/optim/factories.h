// The factories of the two optimizer classes, each with its peak memory use on one rank.
#pragma once

#include "tandem/optim/optimizer.h"

namespace tandem::optim {

// AdamW with float32 moments ignores tensor boundaries, and makes one pass over the flat buffers.
std::unique_ptr<Optimizer> create_flat_adamw(const OptimizerOptions& options,
                                             const ops::Parameters& parameters,
                                             const ShardingConfig& sharding);
int64_t estimate_flat_adamw_bytes(const OptimizerOptions& options,
                                  const ops::Parameters& parameters,
                                  const ShardingConfig& sharding);

// The other optimizers need full tensors, so one rank owns each tensor's state and updates it.
std::unique_ptr<Optimizer> create_per_tensor_optimizer(const OptimizerOptions& options,
                                                       const ops::Parameters& parameters,
                                                       const ShardingConfig& sharding);
int64_t estimate_per_tensor_bytes(const OptimizerOptions& options,
                                  const ops::Parameters& parameters,
                                  const ShardingConfig& sharding);

}  // namespace tandem::optim
