#pragma once

#include "tandem/train/run_setup.h"

namespace tandem::train {

// Logs the run's configuration. Returns the tokens per second at the devices' peak FLOP/s, if
// known. Collective: all ranks must call.
std::optional<double> log_run_summary(const RunSetup& setup);

}  // namespace tandem::train
