// `tandem train` as one process, as the launcher of a job, or as one of its ranks.
#pragma once

#include "tandem/train/train.h"

namespace tandem::cli {

struct TrainRequest {
  std::string recipe;  // a path
  Strings overrides;
  train::StartMode start_mode = train::StartMode::kResume;
};

train::Recipe read_recipe(const TrainRequest& request);

// Prints the sample, and returns the exit status.
int run_training(const TrainRequest& request);
// For a swarm peer, whose recipe is not stored in a file.
int run_training(train::Recipe& recipe);

}  // namespace tandem::cli
