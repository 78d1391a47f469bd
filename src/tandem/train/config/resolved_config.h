#pragma once

#include "tandem/models/model.h"
#include "tandem/objectives/objective.h"
#include "tandem/train/config/recipe.h"

namespace tandem::train {

// A part of a run with one batch size and one sequence length.
struct Stage {
  int64_t batch_size, sequence_length;
};

// `first` equals `main` in a run without a first stage.
struct Stages {
  Stage first, main;
};

// The batch size and the sequence length of `recipe` must be resolved.
Stages get_stages(const Recipe& recipe);

// What training needs from a recipe, once the model, the data and the device have determined every
// `auto` value.
struct ResolvedConfig {
  // For the options that have no `auto` value, and for error messages.
  Recipe recipe;
  std::shared_ptr<const objectives::Objective> objective;
  runtime::DeviceConfig device_config;
  Stages stages;
  double learning_rate;  // at the peak of the schedule
  int64_t eval_interval;
  // Micro-batches of up to this many sequences run as CUDA graphs.
  int64_t max_graph_batch_size;
};

// The data options and the learning rate of `recipe` must be resolved; see `open_model_bundle`.
ResolvedConfig resolve_config(const Recipe& recipe, const models::Model& model,
                              const runtime::DeviceConfig& device_config);

}  // namespace tandem::train
