#pragma once

#include <string>

#include "tandem/train/config/recipe.h"

namespace tandem::train {

struct DryRunResult {
  std::string report;
  bool fits;
};

// Estimates each rank's memory and network traffic without allocating the model, reading the data
// or needing the run's devices.
DryRunResult estimate_resources(Recipe recipe);

}  // namespace tandem::train
