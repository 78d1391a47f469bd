// Recognizes a run's output directory and the entries that the run writes there.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "tandem/io/file.h"

namespace tandem::io {

constexpr auto kRunLockFile = ".tandem.lock";
// {"step": the step in `model/`, "last_step": the run's last step at that time}
constexpr auto kExportRecordFile = "export.json";

// Names of the top-level entries that a run writes. `checkpoints` comes last.
std::span<const std::string_view> get_run_entry_names();

// Whether a run has started in `directory`. A lock file alone is no evidence of that.
bool is_run_directory(const Path& directory);

// Whether `path` is, or is inside, an entry that a run wrote into its output directory.
bool is_run_file(const Path& path);

// "checkpoints/step-N"
Path get_checkpoint_entry(int64_t step);
// N of "step-N"; empty for any other name.
std::optional<int64_t> parse_checkpoint_step(const std::string& name);

enum class CheckpointChoice { kAuto, kBest, kLast };

// For a run's directory, the subdirectory with its model; otherwise empty. kAuto is the checkpoint
// that the run exported, unless the run has continued since, and then the latest. A run without
// checkpoints has only `model/`. Throws UserError if kBest is requested and was not kept.
std::optional<Path> find_run_model(const Path& directory,
                                   CheckpointChoice choice = CheckpointChoice::kAuto);

}  // namespace tandem::io
