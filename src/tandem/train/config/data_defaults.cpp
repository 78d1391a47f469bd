#include "tandem/train/config/data_defaults.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "tandem/core/integers.h"
#include "tandem/core/strings.h"
#include "tandem/data/readers/detection.h"
#include "tandem/models/family.h"

namespace tandem::train {
namespace {

constexpr int64_t kLengthMultiple = 64;
// The default batch size shrinks until the run has this many optimizer steps.
constexpr int64_t kMinDefaultSteps = 50;

int64_t round_up_length(int64_t length) {
  return ceil_div(length, kLengthMultiple) * kLengthMultiple;
}

}  // namespace

void resolve_objective(data::DataOptions& options, const NamedStrings& path_lists,
                       data::Split split, const models::Model& model,
                       const tokenizer::Tokenizer& tokenizer, data::Objective preferred,
                       bool allow_downloads) {
  using data::Objective;
  std::vector<Objective> candidates = models::find_family(model.config()).objectives;
  if (options.objective != Objective::kAuto || options.is_legacy() || candidates.size() == 1)
    return;
  const bool sets_template = options.chat_template != tokenizer::ChatStyle::kFromTokenizer;
  bool prefers_chat = sets_template;
  Strings descriptions;
  for (const auto& [key, paths] : path_lists) {
    const auto detected = data::detect_schema(paths, options, split, allow_downloads);
    if (!detected) continue;
    std::vector<Objective> common = data::get_objectives(detected->schema);
    std::erase_if(
        common, [&](Objective objective) { return !std::ranges::contains(candidates, objective); });
    // Reading a set that no remaining objective can train on reports its schema.
    if (common.empty()) continue;
    candidates = std::move(common);
    prefers_chat |=
        detected->schema == data::Schema::kAlpaca && !tokenizer.get_chat_template().empty();
    const Strings& ignored = detected->ignored_fields;
    descriptions.push_back(std::format(
        "{}: recognized {} in {}{}", key, data::get_schema_name(detected->schema),
        detected->file_name,
        ignored.empty() ? "" : std::format(" (ignoring the fields {:.200})", join(ignored))));
  }
  if (descriptions.empty()) return;
  options.objective = candidates[0];
  for (const Objective objective :
       {prefers_chat ? Objective::kChat : Objective::kAuto, preferred}) {
    if (std::ranges::contains(candidates, objective)) options.objective = objective;
  }
  spdlog::info("{}; the objective is {}", join(descriptions, "; "),
               data::get_objective_name(options.objective));
}

data::DataOptions get_untruncated_options(data::DataOptions options) {
  if (options.max_length && data::reads_records(options.objective))
    options.length = options.max_length;
  return options;
}

int64_t fit_length(int64_t length, const data::PreparedSet& set, const data::DataOptions& options) {
  for (const auto& [name, part] : set.components) length = fit_length(length, part, options);
  if (!options.max_length || !set.components.empty() || !set.dataset.has_known_size())
    return length;
  return std::max(length, std::min(*options.max_length,
                                   round_up_length(set.dataset.get_counts().max_record_length)));
}

void resolve_length_and_batch(Recipe& recipe, data::PreparedData& data) {
  TrainOptions& train = recipe.train;
  const data::Dataset& dataset = data.train.dataset;
  const int64_t default_length = *recipe.data.length;
  const bool has_auto_batch = !train.requested_batch_size && !recipe.data.is_legacy();
  // Otherwise the number of steps does not depend on the data.
  const bool fits_steps =
      has_auto_batch && !train.steps && !train.tokens && dataset.has_known_size();
  const double epochs = train.epochs.value_or(1);

  int64_t length = default_length;
  if (const data::DatasetCounts counts = fits_steps ? dataset.get_counts() : data::DatasetCounts();
      recipe.data.max_length && counts.unsplit_count > 0 &&
      counts.unsplit_count >= counts.record_count) {
    // Packing few records into long sequences would leave too few sequences to make batches of.
    const auto length_per_step = static_cast<int64_t>(epochs * counts.total_record_length /
                                                      (kMinDefaultSteps * train.batch_size));
    length = std::min(length, round_up_length(std::max<int64_t>(1, length_per_step)));
  }
  length = fit_length(length, data.train, recipe.data);
  for (const auto& [name, set] : data.validation) length = fit_length(length, set, recipe.data);
  data.train.set_length(length);
  for (auto& [name, set] : data.validation) set.set_length(length);
  recipe.data.length = length;
  recipe.data.max_length.reset();

  int64_t batch_size = train.batch_size;
  if (has_auto_batch) batch_size = std::min(batch_size, batch_size * default_length / length);
  if (fits_steps)
    batch_size = std::min(
        batch_size, static_cast<int64_t>(epochs * dataset.get_sequence_count() / kMinDefaultSteps));
  train.set_batch_size(std::max<int64_t>(1, batch_size));
}

}  // namespace tandem::train
