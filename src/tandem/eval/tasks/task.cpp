#include "tandem/eval/tasks/task.h"

#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/objectives/objective.h"

namespace tandem::eval {

std::vector<std::unique_ptr<Task>> open_tasks(const Strings& requests, const TaskSettings& settings,
                                              const EvalModel& eval_model) {
  const models::Dimensions dimensions = eval_model.model.dimensions();
  if (const auto kind = eval_model.model.get_non_generative_kind(); kind && !requests.empty())
    throw UserError("tasks need a model that generates text, and this one is {}", *kind);
  std::vector<std::unique_ptr<Task>> tasks;
  std::set<std::string> names;
  for (const std::string& request : requests) {
    TaskDefinition definition = read_definition(request);
    if (!names.insert(definition.name).second) {
      throw UserError(
          "two tasks are named {0}; define one in its own file, which can contain `base: {0}`",
          definition.name);
    }
    definition.shot_count = settings.shot_count.value_or(definition.shot_count);
    if (settings.stride) definition.stride = settings.stride;
    // A model that was trained on raw prompts keeps its base model's template, but does not use it.
    const bool is_chat_model =
        dimensions.encoder.layers == 0 && !eval_model.tokenizer.get_chat_template().empty() &&
        !objectives::make_objective({.objective = settings.objective})->has_raw_prompts();
    definition.chat = definition.type == TaskDefinition::Type::kGeneration &&
                      definition.chat.value_or(is_chat_model);
    tasks.push_back(definition.type == TaskDefinition::Type::kPerplexity
                        ? open_perplexity_task(definition, settings.limit, eval_model)
                        : open_record_task(definition, settings.limit, eval_model));
    tasks.back()->name = definition.name;
  }
  return tasks;
}

std::string format_metrics(const Json& metrics) {
  Strings parts;
  for (const auto& [name, value] : metrics.items()) {
    if (name.ends_with("_stderr")) {
      if (std::isfinite(value.get<double>()))
        parts.back() += std::format(" ± {:.4f}", value.get<double>());
    } else if (value.is_number_integer()) {
      parts.push_back(format_integer(value) + " " + name);
    } else {
      parts.push_back(std::format("{} {:.4f}", name, value.get<double>()));
    }
  }
  return join(parts);
}

}  // namespace tandem::eval
