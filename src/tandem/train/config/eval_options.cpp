#include "tandem/train/config/eval_options.h"

namespace tandem::train {

void EvalOptions::register_options(Options& options) {
  options
      .add("eval.every", interval,
           "Optimizer steps between validations, in addition to those at the start and end. Auto: "
           "`checkpoint.every`.")
      .at_least(0)
      .allow_change_on_resume();
  options
      .add("eval.limit", max_sequence_count,
           "Maximum number of sequences per validation set, sampled evenly; 0 for all.")
      .at_least(0)
      .allow_change_on_resume();
  options
      .add("eval.tasks", tasks,
           "Evaluation tasks to run at each validation, as `TASK` or `TASK=DATA`.")
      .allow_change_on_resume();
  options
      .add("eval.task_limit", max_task_record_count,
           "Maximum number of records per task, taken from its start; 0 for all.")
      .at_least(0)
      .allow_change_on_resume();
  options
      .add("eval.shots", fewshot_count,
           "Number of few-shot examples in each prompt. Auto: each task's default.")
      .at_least(0)
      .at_most(1000)
      .allow_change_on_resume();
  options
      .add("eval.best", best_metric,
           "Metric that selects the best checkpoint: `NAME.METRIC` of a validation set or task, "
           "such as `piqa.acc`. Auto: the loss over all validation sets.")
      .allow_change_on_resume();
  options
      .add("eval.patience", patience,
           "Patience for early stopping: end the run after this many consecutive validations "
           "without improvement; 0 to disable.")
      .at_least(0)
      .allow_change_on_resume();
}

}  // namespace tandem::train
