// Chooses between the recipe's own model and tokenizer, and the copies in a checkpoint.
#pragma once

#include "tandem/train/model_bundle.h"
#include "tandem/train/state.h"

namespace tandem::train {

struct RunBundle {
  ModelBundle bundle;
  // If true, the run's fingerprint keeps the checkpoint's config entries.
  bool is_from_checkpoint = false;
};

// Uses the config and tokenizer of `source_checkpoint` if model.from no longer exists, or if an
// earlier release, which wrote that checkpoint, read the recipe's files differently.
RunBundle open_run_bundle(Recipe& recipe,
                          const std::optional<checkpoint::Checkpoint>& source_checkpoint);

// Updates `previous_state` where model.from or start.from names the same model by another path.
void match_source_paths(const Recipe& recipe, const ModelBundle& bundle, RunState& previous_state);

}  // namespace tandem::train
