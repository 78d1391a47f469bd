#include "tandem/train/validator.h"

#include <spdlog/spdlog.h>

#include "tandem/core/strings.h"
#include "tandem/eval/loss.h"
#include "tandem/train/memory_plan.h"

namespace tandem::train {
namespace {

bool is_lower_better(const std::string& metric) {
  return metric == "loss" || metric == "bits_per_byte" || metric.ends_with("perplexity");
}

}  // namespace

Validator::Validator(const Recipe& recipe, const Sets& sets, const eval::EvalModel& eval_model)
    : recipe_(recipe),
      objective_(objectives::make_objective(recipe.data)),
      sets_(sets),
      model_(eval_model.model),
      tasks_(eval::open_tasks(recipe.eval.tasks,
                              {.limit = recipe.eval.max_task_record_count,
                               .shot_count = recipe.eval.fewshot_count,
                               .objective = recipe.data.objective},
                              eval_model)) {
  validate_options();
}

void Validator::validate_options() const {
  const EvalOptions& eval = recipe_.eval;
  const bool plateau = recipe_.schedule.name == optim::ScheduleOptions::Name::kPlateau;
  const bool lacks_loss = sets_.empty() && (plateau || !eval.best_metric);
  if ((plateau || eval.patience > 0) && (lacks_loss || eval.interval == 0)) {
    recipe_.throw_config_error(std::format(
        "{} needs the validation loss; {}", plateau ? "schedule.name: plateau" : "eval.patience",
        lacks_loss ? "set data.validation or data.holdout" : "set eval.every above 0"));
  }
  Strings known_metrics;
  const auto add_metrics = [&](const std::string& name, const Strings& metrics) {
    for (const std::string& metric : metrics)
      known_metrics.push_back(std::format("{}.{}", name, metric));
  };
  for (const auto& [name, set] : sets_) add_metrics(name, eval::get_loss_metric_names(*objective_));
  for (const auto& task : tasks_) {
    if (sets_.contains(task->name))
      recipe_.throw_config_error("a validation set has the name of the task " + task->name +
                                 "; rename the set");
    add_metrics(task->name, task->get_metric_names());
  }
  if (eval.best_metric && !std::ranges::contains(known_metrics, *eval.best_metric)) {
    recipe_.throw_config_error(std::format("eval.best is '{}'; {}", *eval.best_metric,
                                           known_metrics.empty()
                                               ? "it needs data.validation or eval.tasks"
                                               : "choose from " + join(known_metrics)));
  }
}

void Validator::log_summary() const {
  for (const auto& [name, set] : sets_) spdlog::info("{:7} {}", name, set.format_summary());
  for (const auto& task : tasks_) spdlog::info("{:7} {}", task->name, task->summary);
}

std::optional<ValidationResult> Validator::run(int64_t batch_size,
                                               const distributed::ProcessGroup& group,
                                               const std::function<bool()>& should_stop) const {
  ValidationResult result;
  const auto record_metrics = [&](const char* kind, const std::string& name, eval::Json metrics,
                                  const std::string& data_fingerprint) {
    result.results[kind][name] = metrics;
    for (const auto& [metric, value] : metrics.items()) {
      if (recipe_.eval.best_metric != std::format("{}.{}", name, metric)) continue;
      result.score = value.get<double>() * (is_lower_better(metric) ? 1 : -1);
      result.score_fingerprint = data_fingerprint + metric;
    }
    for (const char* count : {"tokens", "records"}) metrics.erase(count);
    result.summary += std::format("  {}: {}", name, eval::format_metrics(metrics));
  };

  double loss_sum = 0, target_count = 0;
  std::string combined_fingerprint;
  for (const auto& [name, set] : sets_) {
    const auto mean = eval::measure_loss(
        model_, *objective_, data::EvalSubset(set.dataset, recipe_.eval.max_sequence_count),
        batch_size, should_stop, group);
    if (!mean) return std::nullopt;
    const std::string data_fingerprint =
        std::format("{}/{} ", set.dataset.get_fingerprint(), mean->target_count);
    record_metrics("sets", name, *mean, data_fingerprint);
    combined_fingerprint += data_fingerprint;
    loss_sum += mean->loss * mean->target_count;
    target_count += mean->target_count;
  }
  const int64_t max_batch_tokens =
      std::min(get_target_micro_batch_tokens(model_.device()),
               std::max<int64_t>(512, batch_size * *recipe_.data.length));
  for (const auto& task : tasks_) {
    const auto metrics = task->run({group, max_batch_tokens, should_stop});
    if (!metrics) return std::nullopt;
    record_metrics("tasks", task->name, *metrics, task->fingerprint);
  }
  if (target_count > 0) result.loss = loss_sum / target_count;
  if (!recipe_.eval.best_metric)
    std::tie(result.score, result.score_fingerprint) = std::tie(result.loss, combined_fingerprint);
  return result;
}

}  // namespace tandem::train
