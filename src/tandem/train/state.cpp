#include "tandem/train/state.h"

#include <nlohmann/json.hpp>

namespace tandem::train {
namespace {

// The stored names are part of the checkpoint format. A field that is not stored has its default.
template <typename State, typename Visit>
void for_each_field(State& state, Visit visit) {
  visit("step", state.step);
  visit("applied", state.optimizer_step_count);
  visit("first_row", state.first_sequence);
  visit("next_row", state.next_sequence);
  visit("end_row", state.end_sequence);
  visit("cursor", state.cursor);
  visit("first_stage_end", state.first_stage_end);
  visit("tokens", state.token_count);
  visit("skipped_in_a_row", state.consecutive_skip_count);
  visit("loss_scale", state.loss_scale.value);
  visit("finite_updates", state.loss_scale.finite_step_count);
  visit("validated_step", state.validated_step);
  visit("best_step", state.best_step);
  visit("best_loss", state.best_score);
  visit("best_measure", state.best_score_fingerprint);
  visit("stale_validations", state.validations_since_best);
  visit("micro_batch", state.micro_batch_config.micro_batch_size);
  visit("recompute", state.micro_batch_config.recompute);
  visit("main_micro_batch", state.main_micro_batch_config.micro_batch_size);
  visit("main_recompute", state.main_micro_batch_config.recompute);
  visit("schedule_start", state.schedule_start);
  visit("warmup", state.warmup_steps);
  visit("plateau_best", state.plateau.best);
  visit("plateau_bad", state.plateau.bad_validation_count);
  visit("plateau_cooldown", state.plateau.cooldown);
  visit("plateau_cuts", state.plateau.reduction_count);
  visit("identity", state.run_fingerprint);
  visit("model_version", state.model_version);
  visit("source_fingerprint", state.source_fingerprint);
  visit("swarm", state.swarm);
}

template <typename T>
constexpr bool kIsOptional = false;
template <typename T>
constexpr bool kIsOptional<std::optional<T>> = true;

}  // namespace

nlohmann::json encode_run_state(const RunState& state) {
  nlohmann::json json;
  for_each_field(state, [&]<typename T>(const char* name, const T& value) {
    if constexpr (!kIsOptional<T>) {
      json[name] = value;
    } else if (value) {
      json[name] = *value;
    }
  });
  return json;
}

RunState decode_run_state(const nlohmann::json& json) {
  RunState state;
  for_each_field(state, [&]<typename T>(const char* name, T& value) {
    if (!json.contains(name)) return;
    if constexpr (kIsOptional<T>) {
      json[name].get_to(value.emplace());
    } else {
      json[name].get_to(value);
    }
  });
  return state;
}

}  // namespace tandem::train
