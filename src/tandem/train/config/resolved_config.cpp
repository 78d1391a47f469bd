#include "tandem/train/config/resolved_config.h"

#include "tandem/train/memory_plan.h"

namespace tandem::train {

Stages get_stages(const Recipe& recipe) {
  const Stage main{.batch_size = recipe.train.batch_size,
                   .sequence_length = recipe.data.length.value()};
  return {.first = {.batch_size = recipe.first_stage.batch_size.value_or(main.batch_size),
                    .sequence_length =
                        recipe.first_stage.sequence_length.value_or(main.sequence_length)},
          .main = main};
}

ResolvedConfig resolve_config(const Recipe& recipe, const models::Model& model,
                              const runtime::DeviceConfig& device_config) {
  return {.recipe = recipe,
          .objective = objectives::make_objective(recipe.data),
          .device_config = device_config,
          .stages = get_stages(recipe),
          .learning_rate = recipe.optimizer.lr.value(),
          .eval_interval = recipe.eval.interval.value_or(recipe.checkpoint.every),
          .max_graph_batch_size = get_max_graph_batch_size(recipe, model, device_config)};
}

}  // namespace tandem::train
