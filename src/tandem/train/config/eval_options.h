#pragma once

#include "tandem/core/options.h"

namespace tandem::train {

// The `eval` section of a recipe.
struct EvalOptions {
  std::optional<int64_t> interval;
  int64_t max_sequence_count = 100;
  Strings tasks;
  int64_t max_task_record_count = 0;
  std::optional<int64_t> fewshot_count;
  std::optional<std::string> best_metric;
  int64_t patience = 0;

  void register_options(Options& options);
};

}  // namespace tandem::train
