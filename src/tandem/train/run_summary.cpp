#include "tandem/train/run_summary.h"

#include <spdlog/spdlog.h>

#include "tandem/core/strings.h"
#include "tandem/train/run_schedule.h"

namespace tandem::train {
namespace {

// "8 x 512 tokens (about 21.3 examples per step), micro-batch size 4"
std::string format_batch_summary(const Stage& stage, const data::Dataset& data,
                                 MicroBatchConfig micro_batch_config) {
  const auto examples_per_sequence =
      data.with_sequence_length(stage.sequence_length).get_examples_per_sequence();
  return std::format("{} x {} tokens{}, micro-batch size {}{}", stage.batch_size,
                     stage.sequence_length,
                     examples_per_sequence ? std::format(" (about {:.1f} examples per step)",
                                                         *examples_per_sequence * stage.batch_size)
                                           : "",
                     micro_batch_config.micro_batch_size,
                     micro_batch_config.recompute ? " with gradient checkpointing" : "");
}

}  // namespace

std::optional<double> log_run_summary(const RunSetup& setup) {
  const ResolvedConfig& config = setup.config();
  const Recipe& recipe = config.recipe;
  const runtime::DeviceConfig& device_config = config.device_config;
  const distributed::DeviceMesh& mesh = setup.mesh();
  const models::Model& model = *setup.bundle().model;
  const data::PreparedData& data = setup.data();
  const MemoryPlan& plan = setup.memory_plan();
  const RunState& state = setup.initial_state();
  mesh.world.barrier();  // so that all ranks measure the peak concurrently
  const auto peak = runtime::get_peak_flops(device_config);
  const int64_t trainable_count = model.parameters().count(),
                frozen_count = model.parameters().frozen_count();
  spdlog::info(
      "model   {}, {} parameters{}", models::find_family(model.config()).model_type,
      format_integer(trainable_count),
      frozen_count > 0 ? std::format(" to train and {} frozen", format_integer(frozen_count)) : "");
  spdlog::info("train   {}", data.train.format_summary());
  setup.validator().log_summary();
  spdlog::info("device  {}{}", device_config.to_string(),
               peak ? std::format(", peak {} GFLOP/s", format_integer(*peak / 1e9)) : "");
  if (mesh.world.size() > 1) {
    spdlog::info("ranks   {} data x {} tensor{}; device and memory are per rank", mesh.data.size(),
                 mesh.tensor.size(),
                 get_sharding_config(recipe, mesh).sharded ? ", optimizer sharded" : "");
  }
  spdlog::info("memory  about {}{}", format_bytes(plan.peak_bytes),
               plan.can_save_async
                   ? std::format(", and {} to stage a checkpoint", format_bytes(plan.staging_bytes))
                   : "; too little is left to save in the background");
  spdlog::info(
      "run     {} steps of {}, learning rate {:.3g}",
      format_integer(compute_last_step(config.stages, state)),
      format_batch_summary(config.stages.main, data.train.dataset, state.main_micro_batch_config),
      config.learning_rate);
  if (state.is_in_first_stage()) {
    spdlog::info(
        "        but the first {} of {}", format_integer(state.first_stage_end),
        format_batch_summary(config.stages.first, data.train.dataset, state.micro_batch_config));
  }
  if (state.is_finished()) {
    spdlog::info("the run ended at step {}; extend it to continue", state.step);
  } else if (state.validated_step < 0 && !recipe.start.from.empty()) {
    spdlog::info("starting from {} at step {}", recipe.start.from, state.step);
  } else if (state.step > 0) {
    spdlog::info("resuming from step {}", state.step);
  }
  if (!peak) return std::nullopt;
  return mesh.world.size() * *peak / compute_flops_per_token(model, recipe.data);
}

}  // namespace tandem::train
