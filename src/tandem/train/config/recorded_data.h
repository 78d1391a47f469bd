#pragma once

#include <optional>

#include "tandem/data/options.h"
#include "tandem/io/file.h"

namespace tandem::train {

// Returns the `data` options of the run that contains `model_path`: its output directory, model,
// adapter or checkpoint.
std::optional<data::DataOptions> read_run_data_options(const io::Path& model_path);

// Copies the objective-specific settings of `run` to `options`, which has the same objective,
// except those whose keys `overrides` assigns.
void inherit_objective_options(const data::DataOptions& run, const Strings& overrides,
                               data::DataOptions& options);

}  // namespace tandem::train
