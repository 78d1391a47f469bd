#include "tandem/models/interchange.h"

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/models/family.h"

namespace tandem::models {

void apply_overrides(Config& config, const nlohmann::json& overrides) {
  if (overrides.empty()) return;
  if (overrides.contains("model_type")) config.set("model_type", overrides["model_type"]);
  const Family& family = find_family(config);
  for (const auto& [alias, key] : family.config_aliases) {
    if (!overrides.contains(key)) continue;
    if (overrides.value(alias, overrides[key]) != overrides[key]) {
      throw UserError("model.set.{} and model.set.{} name the same setting; keep one", alias, key);
    }
    config.erase(alias);
  }
  if (family.prepare_overrides != nullptr) family.prepare_overrides(config, overrides);
  for (const auto& [key, value] : overrides.items()) config.set(key, value);
}

void validate_exportable(const Config& config) {
  if (const auto validate = find_family(config).validate_exportable) validate(config);
}

void normalize_for_export(Config& config) {
  const Family& family = find_family(config);
  const int64_t vocab_size = create_model(config)->dimensions().vocabulary;
  if (family.make_defaults_explicit != nullptr) family.make_defaults_explicit(config);
  for (const auto& [alias, key] : family.config_aliases) {
    if (config.has(alias)) config.set(key, config.values()[alias]);
    config.erase(alias);
  }
  // transformers checks the type of each field, where Tandem reads null as the default and accepts
  // an integer for a float.
  for (const std::string& key : std::set(config.accessed_keys())) {
    if (!config.has(key) && !key.ends_with("_token_id") && !key.starts_with("rope_")) {
      config.erase(key);
    }
  }
  for (const char* key : {"initializer_range", "initializer_factor", "rms_norm_eps",
                          "layer_norm_eps", "layer_norm_epsilon"}) {
    if (config.values().value(key, nlohmann::json()).is_number()) {
      config.set(key, config.values()[key].get<double>());
    }
  }
  if (const auto id = config.values().value("pad_token_id", nlohmann::json());
      id.is_number() && id >= vocab_size) {
    config.set("pad_token_id", nullptr);
  }
}

// Version 1 ignored these entries, and read an empty rope_scaling instead of rope_parameters.
void upgrade_config(Config& config) {
  if (config.values().value("rope_scaling", nlohmann::json()) == nlohmann::json::object()) {
    config.erase("rope_scaling");
    config.erase("rope_parameters");
  }
  for (const char* key : {"original_max_position_embeddings", "is_causal", "per_layer_config"}) {
    config.erase(key);
  }
  const nlohmann::json layer_types = config.values().value("layer_types", nlohmann::json());
  if (std::ranges::any_of(layer_types, [](const auto& type) { return type != "full_attention"; })) {
    config.erase("layer_types");
  }
}

bool is_version_dependent(const Config& config, const std::string& key) {
  static const std::set<std::string> kKeys = {"original_max_position_embeddings",
                                              "tie_word_embeddings",
                                              "dense_act_fn",
                                              "is_gated_act",
                                              "bos_token_id",
                                              "eos_token_id"};
  return key.starts_with("rope_") || kKeys.contains(key) ||
         find_family(config).config_aliases.contains(key);
}

}  // namespace tandem::models
