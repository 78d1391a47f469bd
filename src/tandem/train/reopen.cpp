#include "tandem/train/reopen.h"

#include <spdlog/spdlog.h>

#include "tandem/core/error.h"
#include "tandem/core/yaml.h"
#include "tandem/models/interchange.h"
#include "tandem/train/resume.h"

namespace tandem::train {
namespace {

ModelBundle open_bundle_without_overrides(Recipe& recipe, const io::Path& checkpoint) {
  // The checkpoint's config already includes the overrides.
  const NamedStrings overrides = std::exchange(recipe.model.set, {});
  ModelBundle bundle = open_checkpoint_bundle(recipe, checkpoint);
  recipe.model.set = overrides;
  return bundle;
}

// Whether `bundle` differs from the model of a version 1 run, and only in version-dependent
// settings.
bool differs_only_by_version(const ModelBundle& bundle, const RunState& state) {
  const models::Config& config = bundle.model->config();
  const Strings keys = find_changed_config_keys(state.run_fingerprint, config);
  if (!std::ranges::all_of(keys, std::bind_front(models::is_version_dependent, config)))
    return false;
  models::Config upgraded = config;
  models::upgrade_config(upgraded);
  return !keys.empty() || upgraded.values() != config.values() ||
         state.run_fingerprint.at(kTokenizerFingerprintKey) !=
             bundle.tokenizer->compute_fingerprint();
}

// Whether `old_name`, from an unknown working directory, can be the path `new_name`.
bool can_be_same_path(const std::string& old_name, const std::string& new_name) {
  if (old_name.empty() || new_name.empty()) return false;
  std::error_code error;
  const auto normalize = [](const io::Path& path) {
    return (path / "").lexically_normal().string();
  };
  if (io::Path(old_name).is_absolute()) {
    return normalize(weakly_canonical(io::Path(old_name), error)) ==
           normalize(weakly_canonical(absolute(io::Path(new_name)), error));
  }
  std::string suffix = normalize(old_name);
  while (suffix.starts_with("../")) suffix.erase(0, 3);
  return normalize(absolute(io::Path(new_name))).ends_with('/' + suffix);
}

}  // namespace

RunBundle open_run_bundle(Recipe& recipe,
                          const std::optional<checkpoint::Checkpoint>& source_checkpoint) {
  if (!source_checkpoint) {
    ModelBundle bundle = open_model_bundle(recipe);
    models::validate_exportable(bundle.model->config());
    return {std::move(bundle)};
  }
  const RunState state = decode_run_state(source_checkpoint->state);
  const bool is_older_version = state.model_version < models::kModelVersion;
  std::string reason = "the release that started this run read its config or tokenizer differently";
  try {
    ModelBundle bundle = open_model_bundle(recipe);
    if (!is_older_version || !differs_only_by_version(bundle, state)) return {std::move(bundle)};
  } catch (const UserError& error) {
    // A run must outlive the directory or repository of its initial weights.
    if (recipe.model.from.empty() && !is_older_version) throw;
    reason = error.what();
  }
  ModelBundle bundle = open_bundle_without_overrides(recipe, source_checkpoint->directory);
  spdlog::warn("{}\nusing the checkpoint's own config and tokenizer instead", reason);
  return {std::move(bundle), true};
}

void match_source_paths(const Recipe& recipe, const ModelBundle& bundle, RunState& previous_state) {
  const RunFingerprint current = Recipe(recipe).bind_options().get_immutable_values();
  const std::string& fingerprint = previous_state.source_fingerprint;
  for (auto& [key, value] : previous_state.run_fingerprint) {
    const bool is_model = key == "model.from";
    if ((!is_model && key != "start.from") || value == current.at(key)) continue;
    const bool is_same = is_model && bundle.weights && !fingerprint.empty()
                             ? bundle.weights->compute_fingerprint() == fingerprint
                             : can_be_same_path(parse_yaml(value, key).Scalar(),
                                                is_model ? recipe.model.from : recipe.start.from);
    if (is_same) value = current.at(key);
  }
}

}  // namespace tandem::train
