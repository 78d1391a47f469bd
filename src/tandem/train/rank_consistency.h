// Checks that all ranks of a job have the same settings. Collective: all ranks must call, and if
// one throws UserError, all do.
#pragma once

#include "tandem/data/prepare.h"
#include "tandem/train/state.h"

namespace tandem::train {

void validate_instruction_sets(const Recipe& recipe, const runtime::DeviceConfig& device_config,
                               const distributed::DeviceMesh& mesh);

// Compares `run_fingerprint` and the validation sets with rank 0's. Each host reads the recipe, the
// model and the data independently, so they can differ.
void validate_rank_consistency(RunFingerprint run_fingerprint, const data::PreparedData& data,
                               const distributed::ProcessGroup& world);

}  // namespace tandem::train
