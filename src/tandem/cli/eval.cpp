#include <spdlog/spdlog.h>

#include <iostream>

#include "tandem/cli/model_arguments.h"
#include "tandem/cli/ranks.h"
#include "tandem/core/error.h"
#include "tandem/core/integers.h"
#include "tandem/data/readers/detection.h"
#include "tandem/eval/loss.h"
#include "tandem/eval/tasks/task.h"
#include "tandem/runtime/nccl.h"
#include "tandem/train/config/data_defaults.h"
#include "tandem/train/config/recorded_data.h"
#include "tandem/train/image_records.h"
#include "tandem/train/memory_plan.h"
#include "tandem/train/model_bundle.h"

namespace tandem::cli {
namespace {

using eval::Json;

struct EvalArguments {
  ModelArguments model;
  Strings paths, tasks, overrides;
  int64_t limit = 0, batch_size = 0, fewshot_count = -1, stride = 0;
  std::string records_path;
  bool json = false;

  auto fields() {
    return std::tie(model.model, model.tokenizer, model.device, model.precision, paths, tasks,
                    overrides, limit, batch_size, fewshot_count, stride, records_path, json);
  }
};

// The sections of a recipe that `overrides` may set.
struct EvalSections {
  explicit EvalSections(const Strings& overrides) {
    Options options;
    data.register_options(options);
    parallel.register_options(options);
    for (const std::string& assignment : overrides) options.assign(assignment);
  }

  data::DataOptions data;
  distributed::ParallelOptions parallel;
};

std::string format_json_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace) + '\n';
}

// Unless the command line sets them, the objective and the fields are those of the model's run,
// provided that they suit the schema of `path`.
data::DataOptions resolve_eval_data_options(const std::string& path, const EvalArguments& arguments,
                                            data::DataOptions options,
                                            const std::optional<data::DataOptions>& run_options,
                                            const LoadedModel& loaded) {
  if (run_options) {
    if (!options.parse_special_tokens)
      options.parse_special_tokens = run_options->parse_special_tokens;
    if (options.ignore_fields.empty()) options.ignore_fields = run_options->ignore_fields;
    const bool names_fields =
        options.field != data::DataOptions().field || options.input_field || options.target_field;
    if (!names_fields && (options.objective == data::Objective::kAuto ||
                          options.objective == run_options->objective)) {
      data::DataOptions with_fields = options;
      with_fields.field = run_options->field;
      with_fields.input_field = run_options->input_field;
      with_fields.target_field = run_options->target_field;
      const auto detected =
          data::detect_schema({path}, with_fields, data::Split::kValid, /*allow_downloads=*/true);
      if (detected &&
          std::ranges::contains(data::get_objectives(detected->schema), run_options->objective))
        options = with_fields;
    }
  }
  train::resolve_objective(options, {{"--data", {path}}}, data::Split::kValid, *loaded.model,
                           *loaded.tokenizer,
                           run_options ? run_options->objective : data::Objective::kAuto);
  if (run_options && options.objective == data::Objective::kAuto)
    options.objective = run_options->objective;
  if (run_options && options.objective == run_options->objective)
    train::inherit_objective_options(*run_options, arguments.overrides, options);
  train::resolve_data_options(options, *loaded.model, "");
  return options;
}

data::PreparedSet prepare_set(const std::string& path, data::DataOptions options,
                              const LoadedModel& loaded, runtime::DeviceKind device) {
  for (const std::string& token : data::get_required_tokens(options)) {
    if (loaded.tokenizer->find_token_id(token)) continue;
    throw UserError(
        "the objective {} needs the token {}, which this model lacks; set data.objective to the "
        "one that it was trained with",
        data::get_objective_name(options.objective), token);
  }
  if (options.chat_template != tokenizer::ChatStyle::kFromTokenizer) {
    throw UserError(
        "data.chat_template is for training; a model is evaluated with its own template");
  }
  options.train = {path};
  data::PreparedSet set = data::prepare_set(
      train::resolve_image_directories(options, *loaded.model, device).train, "--data",
      train::get_untruncated_options(options),
      objectives::make_objective(options)->make_tokenizer_callbacks(*loaded.tokenizer));
  set.set_length(train::fit_length(*options.length, set, options));
  spdlog::info("{}: {}", io::redact_url(path), set.format_summary());
  set.log_truncation_warning(io::redact_url(path));
  return set;
}

// URLs that differ only in their login or query still get a key each.
std::string make_result_key(const std::string& path, const Json& results) {
  const std::string name = io::redact_url(path);
  std::string key = name;
  for (int number = 2; name != path && results.contains(key); ++number)
    key = std::format("{} ({})", name, number);
  return key;
}

std::string evaluate(const EvalArguments& arguments, const EvalSections& sections,
                     distributed::Transport* transport) {
  const auto gpus = runtime::create_gpu_transport(transport, arguments.model.device);
  const distributed::DeviceMesh mesh(gpus ? gpus.get() : transport, sections.parallel.tensor);
  const LoadedModel loaded = arguments.model.load_for_inference(mesh.tensor);
  const models::Model& model = *loaded.model;
  const auto run_options = train::read_run_data_options(arguments.model.model);
  data::DataOptions task_options{.objective = sections.data.objective,
                                 .length = sections.data.length};
  train::resolve_data_options(task_options, model, "");
  const int64_t sequence_length = *task_options.length;
  const int64_t max_batch_tokens = arguments.batch_size > 0
                                       ? arguments.batch_size * sequence_length
                                       : train::get_target_micro_batch_tokens(model.device());

  std::vector<data::PreparedSet> sets;
  sets.reserve(arguments.paths.size());
  std::vector<std::unique_ptr<const objectives::Objective>> set_objectives;
  for (const std::string& path : arguments.paths) {
    const data::DataOptions options =
        resolve_eval_data_options(path, arguments, sections.data, run_options, loaded);
    sets.push_back(prepare_set(path, options, loaded, arguments.model.device));
    set_objectives.push_back(objectives::make_objective(options));
  }
  eval::TaskSettings settings{arguments.limit};
  settings.objective = run_options && sections.data.objective == data::Objective::kAuto
                           ? run_options->objective
                           : sections.data.objective;
  if (arguments.fewshot_count >= 0) settings.shot_count = arguments.fewshot_count;
  if (arguments.stride > 0) settings.stride = arguments.stride;
  const auto all_tasks = eval::open_tasks(arguments.tasks, settings, {model, *loaded.tokenizer});
  for (const auto& task : all_tasks) spdlog::info("{}: {}", task->name, task->summary);

  eval::EvalContext eval_context{mesh.data, max_batch_tokens};
  std::optional<io::File> records_file;
  if (!arguments.records_path.empty() && mesh.world.is_root()) {
    // Do not overwrite a file, since a task's data could easily be passed here by mistake.
    if (exists(io::Path(arguments.records_path)))
      throw UserError("--records: {} exists; name a new file", arguments.records_path);
    records_file.emplace(io::File::create(arguments.records_path));
    eval_context.on_record = [&](const Json& result) {
      records_file->write(format_json_line(result));
    };
  }

  Json results;
  for (size_t i = 0; i < sets.size(); ++i) {
    const std::string key = make_result_key(arguments.paths[i], results);
    results[key] = *eval::measure_loss(
        model, *set_objectives[i], data::EvalSubset(sets[i].dataset, arguments.limit),
        ceil_div(max_batch_tokens, sets[i].dataset.length()), {}, mesh.data);
  }
  for (const auto& task : all_tasks) results[task->name] = *task->run(eval_context);
  if (arguments.json) return format_json_line(results);
  std::string lines;
  for (const auto& [name, metrics] : results.items())
    lines += std::format("{}: {}\n", name, eval::format_metrics(metrics));
  return lines;
}

void run_eval(EvalArguments& requested) {
  const auto make_worker_arguments = [&] {
    if (requested.paths.empty() && requested.tasks.empty()) {
      throw UserError("there is nothing to evaluate; pass --data FILE or --task NAME");
    }
    Strings worker_arguments(1);
    Json::to_cbor(requested.fields(), worker_arguments[0]);
    return worker_arguments;
  };
  const auto make_job = [](const Strings& worker_arguments) {
    EvalArguments arguments;
    const Json fields = Json::from_cbor(worker_arguments[0]);
    std::apply([next = fields.begin()](auto&... field) mutable { ((next++)->get_to(field), ...); },
               arguments.fields());
    const EvalSections sections(arguments.overrides);
    return RankJob{sections.parallel, std::nullopt, [=](distributed::Transport* transport) {
                     return distributed::LaunchResult{0, evaluate(arguments, sections, transport)};
                   }};
  };
  if (const int status = run_on_ranks({{"eval", "MODEL"}, make_worker_arguments, make_job}))
    throw CLI::RuntimeError(status);
}

}  // namespace

void add_eval_command(CLI::App& app) {
  const auto arguments = std::make_shared<EvalArguments>();
  CLI::App* command = app.add_subcommand("eval", "Evaluate a model's loss, or score it on tasks");
  arguments->model.register_options(*command);
  add_repeated_option(*command, "--data", arguments->paths,
                      "A file, directory or glob to compute the loss on");
  add_repeated_option(*command, "--task", arguments->tasks,
                      "A built-in task or a task's file, with =DATA to replace its data");
  command->add_option("overrides", arguments->overrides,
                      "data.OPTION=value or parallel.OPTION=value ..., as in a recipe");
  command
      ->add_option("--limit", arguments->limit,
                   "Maximum sequences per --data, sampled evenly; maximum records per --task, from "
                   "its start")
      ->check(CLI::Range(0, 1 << 30));
  command
      ->add_option("--shots", arguments->fewshot_count,
                   "Number of few-shot examples in each prompt")
      ->check(CLI::Range(0, 1000));
  command
      ->add_option("--stride", arguments->stride,
                   "Stride of a perplexity task's sliding window, in tokens")
      ->check(CLI::Range(1, 1 << 24));
  command
      ->add_option("--batch", arguments->batch_size,
                   "Batch size: sequences per forward pass, each of data.length tokens")
      ->check(CLI::Range(1, 1 << 20));
  command->add_option("--records", arguments->records_path,
                      "A new JSONL file for the result of each task record");
  arguments->model.register_device_options(*command);
  command->add_flag("--json", arguments->json, "Print {data or task: {metric: value}}");
  command->callback([arguments] { run_eval(*arguments); });
}

}  // namespace tandem::cli
