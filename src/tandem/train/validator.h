#pragma once

#include "tandem/data/prepare.h"
#include "tandem/eval/tasks/task.h"
#include "tandem/objectives/objective.h"
#include "tandem/train/config/recipe.h"

namespace tandem::train {

struct ValidationResult {
  // {sets: {name: {metric: value}}, tasks: {...}}; empty if the run has neither.
  nlohmann::ordered_json results;
  std::string summary;            // `results`, formatted for the log
  double loss = NAN;              // the mean over the targets of all sets
  double score = NAN;             // by `eval.best`; lower is better
  std::string score_fingerprint;  // equal for comparable scores
};

// Evaluates the model on the run's validation sets and tasks.
class Validator {
 public:
  using Sets = std::map<std::string, data::PreparedSet>;

  // Opens the tasks. `eval.every` must be resolved. Throws UserError if an option needs a
  // validation metric that the run lacks.
  Validator(const Recipe& recipe, const Sets& sets, const eval::EvalModel& eval_model);

  void log_summary() const;
  // Returns nullopt if `should_stop` returned true. Collective: all ranks must call.
  std::optional<ValidationResult> run(int64_t batch_size, const distributed::ProcessGroup& group,
                                      const std::function<bool()>& should_stop) const;

 private:
  void validate_options() const;

  const Recipe& recipe_;
  std::unique_ptr<const objectives::Objective> objective_;
  const Sets& sets_;
  const models::Model& model_;
  std::vector<std::unique_ptr<eval::Task>> tasks_;
};

}  // namespace tandem::train
