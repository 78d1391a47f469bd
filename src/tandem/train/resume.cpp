#include "tandem/train/resume.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>

#include "tandem/core/error.h"
#include "tandem/core/integers.h"
#include "tandem/core/strings.h"
#include "tandem/train/run_schedule.h"

namespace tandem::train {
namespace {

constexpr auto kPrecisionKey = "train.precision";
constexpr auto kTrainingDataKey = "the training data";
constexpr std::string_view kConfigPrefix = "config.json's ";

int64_t compute_end_sequence(const Recipe& recipe, const data::Dataset& data,
                             const RunState& state) {
  const TrainOptions& train = recipe.train;
  if (train.steps || train.tokens) {
    const int64_t tokens_per_step = train.batch_size * data.length();
    const int64_t steps = train.steps ? *train.steps : ceil_div(*train.tokens, tokens_per_step);
    return state.next_sequence + count_sequences_until(get_stages(recipe), state, steps);
  }
  return state.first_sequence +
         std::max<int64_t>(1, std::llround(train.epochs.value_or(1) * data.get_sequence_count()));
}

int64_t compute_first_stage_end(const Recipe& recipe) {
  return static_cast<int64_t>(recipe.first_stage.fraction * recipe.train.steps.value_or(0));
}

// A schedule that has already started keeps its warmup length.
void resolve_warmup(Recipe& recipe, RunState& state, bool is_schedule_started) {
  if (recipe.optimizer.relative_step) return;
  const int64_t steps = recipe.schedule.steps.value_or(
      compute_last_step(get_stages(recipe), state) - state.schedule_start);
  state.warmup_steps = recipe.schedule.warmup.value_or(
      is_schedule_started ? state.warmup_steps : optim::get_default_warmup(steps));
  recipe.schedule.warmup = state.warmup_steps;
  state.run_fingerprint["schedule.warmup"] = std::to_string(state.warmup_steps);
}

// Returns the state that a new run inherits from `source`, the state of `start.from`.
RunState inherit_state(const Recipe& recipe, const RunState& source,
                       const RunFingerprint& run_fingerprint) {
  const StartOptions& start = recipe.start;
  const auto require_same = [&](const std::string& name, const char* fix) {
    if (source.run_fingerprint.at(name) == run_fingerprint.at(name)) return;
    recipe.throw_config_error(std::format("{} was {} in start.from, and is {} here; {}", name,
                                          source.run_fingerprint.at(name), run_fingerprint.at(name),
                                          fix));
  };
  require_same(kTokenizerFingerprintKey, "use that run's tokenizer and special tokens");
  RunState state;
  if (!start.resets("optimizer")) {
    require_same("optimizer.name", "add optimizer to start.reset");
    state.optimizer_step_count = source.optimizer_step_count;
    state.loss_scale = source.loss_scale;
  }
  if (!start.resets("step")) {
    state.step = source.step;
    state.token_count = source.token_count;
  }
  state.schedule_start = state.step;
  if (!start.resets("schedule")) {
    state.schedule_start -= source.step - source.schedule_start;
    state.warmup_steps = source.warmup_steps;
    state.plateau = source.plateau;
  }
  if (!start.resets("data")) {
    for (const char* name : {kTrainingDataKey, "data.length"})
      require_same(name, "add data to start.reset");
    state.next_sequence = source.next_sequence;
    state.first_sequence = start.resets("step") ? source.next_sequence : source.first_sequence;
    state.cursor = source.cursor;
  }
  return state;
}

Strings list_differences(RunFingerprint previous, const RunFingerprint& current) {
  // An option that was added after the run started had its default value in that run.
  for (const auto& [name, default_value] : Recipe().bind_options().get_immutable_values()) {
    if (default_value != "auto") previous.emplace(name, default_value);
  }
  RunFingerprint merged = previous;
  merged.insert(current.begin(), current.end());
  Strings lines;
  for (const auto& [name, unused] : merged) {
    // Any other key that only one of two Tandem versions has is not a change by the user.
    if (!name.starts_with(kConfigPrefix) && !(previous.contains(name) && current.contains(name)))
      continue;
    const auto get_value = [&](const RunFingerprint& entries) {
      return entries.contains(name) ? entries.at(name) : "unset";
    };
    if (get_value(previous) != get_value(current)) {
      lines.push_back(
          std::format("  {} was {}, and is now {}", name, get_value(previous), get_value(current)));
    }
  }
  return lines;
}

RunFingerprint get_config_fingerprint(const models::Config& config) {
  RunFingerprint run_fingerprint;
  for (const auto& [key, value] : config.values().items()) {
    // These describe the file and not the model.
    if (key == "architectures" || key.ends_with("dtype") || key.starts_with('_') ||
        key == "transformers_version") {
      continue;
    }
    run_fingerprint[std::string(kConfigPrefix) + key] = value.dump();
  }
  return run_fingerprint;
}

}  // namespace

Strings find_changed_config_keys(const RunFingerprint& run_fingerprint,
                                 const models::Config& config) {
  RunFingerprint stored_entries, changed;
  copy_config_fingerprint(run_fingerprint, stored_entries);
  std::ranges::set_symmetric_difference(stored_entries, get_config_fingerprint(config),
                                        std::inserter(changed, changed.end()));
  Strings keys;
  for (const auto& [name, value] : changed) keys.push_back(name.substr(kConfigPrefix.size()));
  return keys;
}

void copy_config_fingerprint(const RunFingerprint& source, RunFingerprint& run_fingerprint) {
  const auto is_config = [](const auto& entry) { return entry.first.starts_with(kConfigPrefix); };
  std::erase_if(run_fingerprint, is_config);
  std::ranges::copy_if(source, std::inserter(run_fingerprint, run_fingerprint.end()), is_config);
}

RunFingerprint compute_run_fingerprint(Recipe recipe, const ModelBundle& bundle,
                                       const data::PreparedData& data,
                                       const runtime::DeviceConfig& device_config) {
  recipe.train.precision = device_config.precision;
  RunFingerprint run_fingerprint = recipe.bind_options().get_immutable_values();
  run_fingerprint[kTokenizerFingerprintKey] = bundle.tokenizer->compute_fingerprint();
  run_fingerprint[kTrainingDataKey] = std::format(
      "{} targets with fingerprint {}", format_integer(data.train.dataset.get_target_count()),
      data.train.dataset.get_fingerprint());
  if (recipe.schedule.name == optim::ScheduleOptions::Name::kPlateau) {
    std::string& validation = run_fingerprint["the validation that the plateau follows"];
    validation = std::format("every {} updates, limit {}, on", *recipe.eval.interval,
                             recipe.eval.max_sequence_count);
    for (const auto& [name, set] : data.validation)
      validation += " " + set.dataset.get_fingerprint();
  }
  run_fingerprint.merge(get_config_fingerprint(bundle.model->config()));
  return run_fingerprint;
}

RunState make_initial_state(Recipe& recipe, const data::Dataset& data,
                            RunFingerprint run_fingerprint, const std::optional<RunState>& source) {
  RunState state = source ? inherit_state(recipe, *source, run_fingerprint) : RunState();
  state.run_fingerprint = std::move(run_fingerprint);
  state.first_stage_end = compute_first_stage_end(recipe);
  state.end_sequence = compute_end_sequence(recipe, data, state);
  if (state.is_finished()) {
    recipe.throw_config_error(
        std::format("start.from is at step {}, which leaves nothing to train; extend the run, or "
                    "add step to start.reset",
                    state.step));
  }
  resolve_warmup(recipe, state, source && !recipe.start.resets("schedule"));
  return state;
}

RunState make_resumed_state(Recipe& recipe, const data::Dataset& data,
                            RunFingerprint run_fingerprint, const RunState& previous_state,
                            bool allow_changes) {
  RunState state = previous_state;
  state.run_fingerprint = std::move(run_fingerprint);
  // A completed first stage does not restart when the run is extended.
  if (previous_state.is_in_first_stage()) state.first_stage_end = compute_first_stage_end(recipe);
  state.end_sequence = compute_end_sequence(recipe, data, state);
  resolve_warmup(recipe, state, /*is_schedule_started=*/true);

  RunFingerprint previous = previous_state.run_fingerprint;
  const std::string& precision = state.run_fingerprint.at(kPrecisionKey);
  if (recipe.train.precision == runtime::Precision::kAuto && previous[kPrecisionKey] != precision) {
    spdlog::warn("the run was in {}, and continues in {}, which suits this device",
                 previous[kPrecisionKey], precision);
    previous[kPrecisionKey] = precision;
  }
  Strings changes = list_differences(previous, state.run_fingerprint);
  const bool is_extended =
      previous_state.is_finished() && state.end_sequence > previous_state.end_sequence;
  if (state.end_sequence != previous_state.end_sequence && !is_extended) {
    changes.push_back(
        std::format("  the length (train.steps, epochs or tokens) was {} sequences, and is now {}",
                    previous_state.end_sequence, state.end_sequence));
  }
  const std::string list = join(changes, "\n");
  if (state.end_sequence < state.next_sequence) {
    throw UserError(
        "{} is at step {}, past the end of this recipe:\n{}\nExtend the run, or start over with "
        "--restart, which moves the previous run to a subdirectory",
        recipe.output, state.step, list);
  }
  if (!changes.empty() && !allow_changes) {
    throw UserError(
        "{} contains step {} of a run that differs from this one:\n{}\nResume anyway with "
        "--allow-changes, start over with --restart, which moves the previous run to a "
        "subdirectory, or choose another output",
        recipe.output, state.step, list);
  }
  if (!changes.empty()) spdlog::warn("resuming with changes:\n{}", list);
  return state;
}

}  // namespace tandem::train
