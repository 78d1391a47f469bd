// Writes `model/` and `adapter/` at the end of a run.
#pragma once

#include "tandem/checkpoint/lora_base.h"
#include "tandem/train/model_bundle.h"
#include "tandem/train/state.h"

namespace tandem::train {

// Whether the run saves and keeps the checkpoint with the best validation score.
bool keeps_best_checkpoint(const Recipe& recipe);

// Throws UserError if `checkpoint.export` is `best` and the run has nothing to validate on.
void validate_export_options(const Recipe& recipe, const data::PreparedData& data);

// Leaves the exported step's weights in the model. Collective: all ranks must call.
void export_run(const Recipe& recipe, const ModelBundle& bundle, const RunState& state,
                const checkpoint::LoraBase& lora_base, checkpoint::Storage& storage,
                const distributed::DeviceMesh& mesh);

}  // namespace tandem::train
