#pragma once

#include <cstdint>
#include <optional>

#include "tandem/core/options.h"

namespace tandem::distributed {

// The `parallel` section of a recipe.
struct ParallelOptions {
  std::optional<int64_t> processes;
  Strings hosts;
  int64_t tensor = 1;
  bool shard_optimizer = true;
  enum class ReduceDtype { kFloat32, kBFloat16 } reduce_dtype = ReduceDtype::kFloat32;
  double timeout = 60;  // seconds
  std::optional<double> progress_timeout;
  int64_t max_restarts = 0;

  void register_options(Options& options);
};

}  // namespace tandem::distributed
