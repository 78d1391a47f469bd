#include "tandem/train/run_schedule.h"

#include <algorithm>

#include "tandem/core/integers.h"

namespace tandem::train {
namespace {

int64_t count_remaining_first_stage_steps(const RunState& state) {
  return std::max<int64_t>(0, state.first_stage_end - state.step);
}

}  // namespace

int64_t count_sequences_until(const Stages& stages, const RunState& state, int64_t end_step) {
  const int64_t first_stage_steps = count_remaining_first_stage_steps(state);
  return first_stage_steps * stages.first.batch_size +
         (end_step - state.step - first_stage_steps) * stages.main.batch_size;
}

int64_t compute_last_step(const Stages& stages, const RunState& state) {
  const int64_t first_stage_steps = count_remaining_first_stage_steps(state);
  const int64_t main_stage_sequences =
      state.end_sequence - state.next_sequence - first_stage_steps * stages.first.batch_size;
  return state.step + first_stage_steps + ceil_div(main_stage_sequences, stages.main.batch_size);
}

double compute_learning_rate(const ResolvedConfig& config, const RunState& state) {
  const Recipe& recipe = config.recipe;
  const Stages& stages = config.stages;
  const optim::OptimizerOptions& optimizer = recipe.optimizer;
  const double lr =
      optimizer.relative_step
          ? optim::compute_relative_step_lr(config.learning_rate, state.optimizer_step_count + 1,
                                            optimizer.warmup_init)
          : optim::compute_learning_rate(
                recipe.schedule, config.learning_rate,
                {.completed_steps = state.step - state.schedule_start,
                 .total_steps = compute_last_step(stages, state) - state.schedule_start,
                 .reduction_count = state.plateau.reduction_count});
  if (!state.is_in_first_stage() || !recipe.first_stage.scale_lr) return lr;
  return lr * stages.first.batch_size / stages.main.batch_size;
}

}  // namespace tandem::train
