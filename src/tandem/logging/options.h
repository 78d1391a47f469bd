#pragma once

#include "tandem/core/options.h"

namespace tandem::logging {

// The `log` section of a recipe.
struct LogOptions {
  int64_t interval = 10;
  bool tensorboard = true;
  struct Wandb {
    std::string project, entity, name, notes;
  } wandb;

  void register_options(Options& options);
};

}  // namespace tandem::logging
