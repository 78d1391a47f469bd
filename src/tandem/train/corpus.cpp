#include "tandem/train/corpus.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/objectives/objective.h"
#include "tandem/train/config/data_defaults.h"
#include "tandem/train/image_records.h"

namespace tandem::train {
namespace {

bool is_stored_data(const Recipe& recipe, const data::PreparedData& data) {
  return recipe.stored_data_fingerprint.ends_with(data.train.dataset.get_fingerprint());
}

}  // namespace

void adopt_stored_defaults(Recipe& recipe,
                           const std::map<std::string, std::string>& run_fingerprint) {
  const auto get_integer = [&](const std::string& key) {
    return std::stoll(run_fingerprint.at(key));
  };
  data::DataOptions& data = recipe.data;
  if (!data.version) {
    data.version = run_fingerprint.contains("data.version") ? get_integer("data.version")
                                                            : data::kLegacyDataVersion;
  }
  if (!data.length) data.length = get_integer("data.length");
  if (!recipe.train.requested_batch_size) recipe.train.set_batch_size(get_integer("train.batch"));
  if (data.objective == data::Objective::kAuto) {
    // The first checkpoint format predates the option.
    const auto stored_entry = run_fingerprint.find("data.objective");
    const std::string stored_name =
        stored_entry == run_fingerprint.end() ? "causal" : stored_entry->second;
    for (const auto& [name, objective] : data::kObjectiveNames) {
      if (name == stored_name) data.objective = objective;
    }
  }
  recipe.stored_data_fingerprint = run_fingerprint.at("the training data");
}

data::PreparedData prepare_data(Recipe& recipe, const models::Model& model,
                                const tokenizer::Tokenizer& tokenizer,
                                const distributed::ProcessGroup& group) {
  if (recipe.data.train.empty() && recipe.data.mixture.empty()) {
    recipe.throw_config_error("there is no data; set data.train to files, directories or globs");
  }
  data::DataOptions options =
      get_untruncated_options(resolve_image_directories(recipe.data, model, recipe.train.device));
  const data::TokenizerCallbacks callbacks =
      objectives::make_objective(recipe.data)->make_tokenizer_callbacks(tokenizer);
  data::PreparedData data = data::prepare_data(options, callbacks, group);
  // Adding or removing `data.validation` switches the default holdout, but a stored run keeps its
  // own.
  if (!recipe.stored_data_fingerprint.empty() && !options.holdout &&
      !is_stored_data(recipe, data)) {
    options.use_default_holdout = !options.validation.empty();
    data::PreparedData alternative = data::prepare_data(options, callbacks, group);
    if (is_stored_data(recipe, alternative)) data = std::move(alternative);
  }
  if (options.is_legacy() && !recipe.stored_data_fingerprint.empty() &&
      !is_stored_data(recipe, data)) {
    spdlog::warn(
        "the data differs from the stored run's, but is read by its data.version, 1; to read it by "
        "the current rules, set data.version={}",
        data::kDataVersion);
  }
  resolve_length_and_batch(recipe, data);
  // A run that had no special token in its data is the same run with the option set to false.
  recipe.data.parse_special_tokens = recipe.data.parse_special_tokens.value_or(false);
  data.train.log_truncation_warning("the training data");
  for (const auto& [name, set] : data.validation) set.log_truncation_warning(name);
  return data;
}

data::SequenceIterator make_training_iterator(const Recipe& recipe, const data::Dataset& dataset) {
  return {dataset, RandomKey(recipe.train.seed) / "rows", recipe.data.shuffle};
}

}  // namespace tandem::train
