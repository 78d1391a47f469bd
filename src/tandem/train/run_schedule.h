// Step counts and the learning rate at each point of a run.
#pragma once

#include "tandem/train/config/resolved_config.h"
#include "tandem/train/state.h"

namespace tandem::train {

// Returns the number of sequences in the steps from `state.step` to `end_step`.
int64_t count_sequences_until(const Stages& stages, const RunState& state, int64_t end_step);

// The step at which the run ends, unless it stops early.
int64_t compute_last_step(const Stages& stages, const RunState& state);

// Returns the learning rate of the next optimizer step.
double compute_learning_rate(const ResolvedConfig& config, const RunState& state);

}  // namespace tandem::train
