// Builds a run's initial state: a new one, that of its own checkpoint, or another run's.
#pragma once

#include <optional>

#include "tandem/train/model_bundle.h"
#include "tandem/train/state.h"

namespace tandem::train {

// The key of the tokenizer's fingerprint in a RunFingerprint.
constexpr auto kTokenizerFingerprintKey = "the tokenizer";

// Returns the keys of `config` whose values differ from those in `run_fingerprint`.
Strings find_changed_config_keys(const RunFingerprint& run_fingerprint,
                                 const models::Config& config);

// Replaces the config.json entries of `run_fingerprint` with those of `source`.
void copy_config_fingerprint(const RunFingerprint& source, RunFingerprint& run_fingerprint);

// Returns every setting that determines the run's result, except `schedule.warmup`, which
// `make_initial_state` and `make_resumed_state` resolve.
RunFingerprint compute_run_fingerprint(Recipe recipe, const ModelBundle& bundle,
                                       const data::PreparedData& data,
                                       const runtime::DeviceConfig& device_config);

// Returns the state of a new run. It inherits from `source`, the state of `start.from`, everything
// that `start.reset` does not list.
RunState make_initial_state(Recipe& recipe, const data::Dataset& data,
                            RunFingerprint run_fingerprint, const std::optional<RunState>& source);

// Throws UserError with a list of the differences if `run_fingerprint` or the run's length differs
// from `previous_state`, unless `allow_changes`. Extending a finished run is not a difference.
RunState make_resumed_state(Recipe& recipe, const data::Dataset& data,
                            RunFingerprint run_fingerprint, const RunState& previous_state,
                            bool allow_changes);

}  // namespace tandem::train
