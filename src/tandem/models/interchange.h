// Keeps the meaning of a config.json the same for Tandem and for transformers.
#pragma once

#include "tandem/models/config.h"

namespace tandem::models {

// Sets the entries of the JSON object `overrides`, and removes entries that would shadow them.
// Throws UserError for overrides that contradict each other.
void apply_overrides(Config& config, const nlohmann::json& overrides);

// Throws UserError for a config that Tandem can train, but transformers cannot load.
void validate_exportable(const Config& config);

// Rewrites a valid config so that transformers accepts it and builds the same model.
void normalize_for_export(Config& config);

// How configs and tokenizer files are interpreted. Version 1 is that of Tandem 0.2.
constexpr int64_t kModelVersion = 2;

// Rewrites a config of version 1 so that it describes the same model in kModelVersion.
void upgrade_config(Config& config);

// Whether the same files and overrides can resolve `key` to a different value than in version 1.
bool is_version_dependent(const Config& config, const std::string& key);

}  // namespace tandem::models
