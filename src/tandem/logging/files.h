// The log files in a run's output directory.
#pragma once

#include "tandem/core/options.h"

namespace tandem::logging {

constexpr auto kRecipeFile = "recipe.yaml", kMetricsFile = "metrics.jsonl",
               kValidationFile = "validation.jsonl", kTimingFile = "timing.jsonl",
               kSamplesFile = "samples.jsonl", kSwarmFile = "swarm.json", kWandbIdFile = "wandb.id";
// Subdirectories.
constexpr auto kImagesDirectory = "samples", kTensorBoardDirectory = "tensorboard",
               kWandbDirectory = "wandb";

// The files that a resumed run continues.
inline const Strings kLogFiles = {kMetricsFile, kValidationFile, kTimingFile,
                                  kSamplesFile, kSwarmFile,      kWandbIdFile};

// A recipe's values by their dotted keys, with passwords and queries removed from URLs.
std::map<std::string, std::string> get_redacted_values(const std::string& yaml,
                                                       const std::string& source);

}  // namespace tandem::logging
