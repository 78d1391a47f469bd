// Benchmarks and other evaluations on records that are not packed into sequences.
#pragma once

#include <nlohmann/json.hpp>

#include "tandem/data/options.h"
#include "tandem/eval/likelihood.h"
#include "tandem/eval/tasks/definition.h"
#include "tandem/tokenizer/tokenizer.h"

namespace tandem::eval {

using Json = nlohmann::ordered_json;

struct TaskSettings {
  int64_t limit = 0;  // the maximum number of records or documents; 0 for all
  // These override the values in the task definitions.
  std::optional<int64_t> shot_count, stride;
  // What the model was trained with, if known.
  data::Objective objective = data::Objective::kAuto;
};

struct EvalContext {
  // The records are sharded across these ranks, and each gets the result. `should_stop` must return
  // the same value on all of them.
  distributed::ProcessGroup group;
  int64_t max_batch_tokens;
  std::function<bool()> should_stop;           // optional; polled periodically
  std::function<void(const Json&)> on_record;  // optional; receives each record's result, in order
};

// `model` and `tokenizer` must outlive this object and the tasks that use it.
struct EvalModel {
  const models::Model& model;
  const tokenizer::Tokenizer& tokenizer;
};

class Task {
 public:
  virtual ~Task() = default;

  // Returns {metric: value}, or nullopt if it was stopped.
  virtual std::optional<Json> run(const EvalContext& eval_context) const = 0;
  // The names of the metrics that can select the best checkpoint.
  virtual Strings get_metric_names() const = 0;

  std::string name;
  std::string summary;      // "1,838 records, 5-shot"
  std::string fingerprint;  // equal for tasks with the same examples and settings
};

// Reads each request's records once, and throws UserError for any that cannot be evaluated. The
// model need not be allocated yet. See `read_definition` for the syntax of a request.
std::vector<std::unique_ptr<Task>> open_tasks(const Strings& requests, const TaskSettings& settings,
                                              const EvalModel& eval_model);

// "acc 0.3256 ± 0.0065, perplexity 40.0554 ± 1.4881"
std::string format_metrics(const Json& metrics);

std::unique_ptr<Task> open_record_task(TaskDefinition definition, int64_t limit,
                                       const EvalModel& eval_model);
std::unique_ptr<Task> open_perplexity_task(const TaskDefinition& definition, int64_t limit,
                                           const EvalModel& eval_model);

}  // namespace tandem::eval
