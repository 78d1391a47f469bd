#include "tandem/logging/options.h"

namespace tandem::logging {

void LogOptions::register_options(Options& options) {
  options.add("log.every", interval, "Optimizer steps between lines of metrics.jsonl.")
      .at_least(1)
      .allow_change_on_resume();
  options.add("log.tensorboard", tensorboard, "Write TensorBoard's event files.")
      .allow_change_on_resume();
  options.add("log.wandb.project", wandb.project, "Report to this Weights & Biases project.")
      .allow_change_on_resume();
  options
      .add("log.wandb.entity", wandb.entity,
           "The W&B entity that owns the project. By default, the client's.")
      .allow_change_on_resume();
  options
      .add("log.wandb.name", wandb.name,
           "The run's name in W&B. By default, the name of its output directory.")
      .allow_change_on_resume();
  options.add("log.wandb.notes", wandb.notes, "A comment on the run.").allow_change_on_resume();
}

}  // namespace tandem::logging
