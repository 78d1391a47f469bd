#include "tandem/train/config/recipe.h"

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/remote.h"
#include "tandem/train/config/foreign_keys.h"

namespace tandem::train {
namespace {

void register_options(ModelOptions& model, Options& options) {
  options.add(
      "model.from", model.from,
      "Pretrained model to fine-tune: a Hugging Face Hub id, a directory or a weights file.");
  options
      .add("model.config", model.config,
           "Model config for training from scratch, or for a weights file: a config.json, or a hub "
           "id or directory that contains one.")
      .allow_change_on_resume();
  options
      .add("model.set", model.set,
           "Overrides of config.json entries, such as `model.set.n_layer=2`. If they include "
           "`model_type`, no config file is needed.")
      .allow_change_on_resume();
  options
      .add("model.image_tokenizer", model.image_tokenizer,
           "For DALL-E: a VQGAN's directory, run or .ckpt file, or a recipe that trains one first.")
      .allow_change_on_resume();
  options
      .add("model.dropout", model.dropout,
           "Dropout probability; overrides every dropout rate in the model's config.")
      .at_least(0)
      .below(1);
  options.add("model.special_tokens", model.special_tokens,
              "Special tokens to add to the tokenizer. The embeddings are resized to fit them.");
  options.add(
      "model.freeze", model.freeze,
      "Parameters to freeze: glob patterns of their state-dict names, such as `*.layers.0.*`.");
  options
      .add_choice("model.export_precision", model.export_precision, runtime::kPrecisionNames,
                  "The dtype of the exported model. Auto: that of `model.from` if the conversion "
                  "is lossless, else fp32.")
      .allow_change_on_resume();
}

void register_options(StartOptions& start, Options& options) {
  options.add("start.from", start.from,
              "Another run's output directory or checkpoint, whose weights and training state a "
              "new run continues from.");
  options.add("start.reset", start.reset,
              "State of `start.from` to reset: any of `optimizer`, `schedule`, `step` and `data`.");
}

void register_options(FirstStageOptions& stage, Options& options) {
  options
      .add("first_stage.share", stage.fraction,
           "Fraction of `train.steps` in the first stage, which has its own batch size and "
           "sequence length.")
      .at_least(0)
      .below(1);
  options
      .add("first_stage.batch", stage.batch_size,
           "First-stage batch size, in sequences per optimizer step. Auto: `train.batch`.")
      .at_least(1)
      .at_most(1e6);
  options
      .add("first_stage.length", stage.sequence_length,
           "First-stage sequence length, in tokens. Auto: `data.length`.")
      .at_least(1)
      .at_most(1 << 24);
  options.add("first_stage.scale_lr", stage.scale_lr,
              "Scale the first stage's learning rate by its batch size divided by `train.batch`.");
}

void register_options(TrainOptions& train, Options& options) {
  using enum TrainOptions::Recompute;
  // On resume, the run's length is compared in sequences, whichever option sets it.
  options.add("train.steps", train.steps, "Training length in optimizer steps.")
      .at_least(1)
      .at_most(1e10)
      .allow_change_on_resume();
  options
      .add("train.epochs", train.epochs,
           "Training length in epochs, instead of `train.steps`. If no length is set, 1.")
      .above(0)
      .at_most(1e6)
      .allow_change_on_resume();
  options
      .add("train.tokens", train.tokens,
           "Training length in tokens, instead of `train.steps`; rounded up to a multiple of the "
           "tokens per step.")
      .at_least(1)
      .allow_change_on_resume();
  options
      .add("train.batch", train.requested_batch_size,
           "Global batch size: sequences per optimizer step, over all ranks and gradient "
           "accumulation steps. Auto: 8, or fewer if the dataset is small or its records are long.")
      .at_least(1)
      .at_most(1e6);
  options
      .add("train.micro_batch", train.micro_batch_size,
           "Micro-batch size (per-device batch size): sequences per forward pass on each rank. A "
           "step uses gradient accumulation over micro-batches to reach `train.batch`. Auto: a "
           "size that is fast and fits in memory, or the checkpoint's.")
      .at_least(1)
      .allow_change_on_resume();
  options
      .add_choice("train.recompute", train.recompute,
                  {{"auto", kAuto}, {"true", kOn}, {"false", kOff}},
                  "Use gradient checkpointing (activation checkpointing): recompute each layer's "
                  "activations in the backward pass to save memory. Auto: if one sequence would "
                  "not fit otherwise.")
      .allow_change_on_resume();
  options
      .add("train.memory", train.memory_gib,
           "Device memory budget of each rank, in GiB. Auto: all free memory.")
      .above(0)
      .allow_change_on_resume();
  options.add_choice(
      "train.precision", train.precision, runtime::kTrainingPrecisionNames,
      "Compute dtype of matrix multiplications, for mixed precision training. Master weights and "
      "accumulated gradients stay in float32. Auto: bf16 if the hardware supports it, else fp32 on "
      "a CPU and fp16 on a GPU. int8 is faster and less precise, on CPUs with AVX512-BF16.");
  options.add("train.tf32", train.tf32, "On a GPU, allow TF32 in fp32 matrix multiplications.")
      .allow_change_on_resume();
  options
      .add("train.cuda_graphs", train.cuda_graphs,
           "On a GPU, replay each micro-batch as a CUDA graph. Auto: if kernel launch overhead "
           "would dominate the step time.")
      .allow_change_on_resume();
  options
      .add_choice("train.device", train.device, runtime::kDeviceNames,
                  "Device to train on. Auto: a GPU if one is available.")
      .allow_change_on_resume();
  options
      .add("train.threads", train.threads,
           "CPU threads per rank. Auto: one for each of the rank's cores.")
      .at_least(1)
      .at_most(1024)
      .allow_change_on_resume();
  options.add("train.seed", train.seed,
              "Random seed for weight initialization, data order and dropout.");
  options
      .add("train.max_skipped", train.max_consecutive_skips,
           "Stop after this many consecutive steps that were skipped for a non-finite (NaN or "
           "infinite) loss or gradient.")
      .at_least(1)
      .allow_change_on_resume();
}

// Paths are relative to the working directory, unless they start with `$RECIPE_DIR`.
void expand_paths(Recipe& recipe, const io::Path& file) {
  const std::string directory = file.has_parent_path() ? file.parent_path().string() : ".";
  const auto expand = [&](std::string& path) {
    constexpr std::string_view kRecipeDirectoryVariable = "$RECIPE_DIR";
    if (path.starts_with(kRecipeDirectoryVariable))
      path.replace(0, kRecipeDirectoryVariable.size(), directory);
    path = io::expand_home(path);
  };
  for (auto* path : {&recipe.model.from, &recipe.model.config, &recipe.model.image_tokenizer,
                     &recipe.start.from, &recipe.tokenizer, &recipe.output}) {
    expand(*path);
  }
  for (std::string& task : recipe.eval.tasks) {
    const size_t equals = task.find('=');
    std::string data = equals == std::string::npos ? "" : task.substr(equals + 1);
    expand(task.erase(std::min(equals, task.size())));
    expand(data);
    if (equals != std::string::npos) task += '=' + data;
  }
  recipe.data.for_each_path_list(
      [&](const std::string&, Strings& paths) { std::ranges::for_each(paths, expand); });
}

// An override that sets one of several mutually exclusive options clears the others that the file
// set.
void clear_overridden_alternatives(Recipe& recipe, const Strings& overrides) {
  Recipe overridden;
  Options options = overridden.bind_options();
  for (const std::string& assignment : overrides) options.assign(assignment);
  if (overridden.train.steps || overridden.train.epochs || overridden.train.tokens) {
    recipe.train.steps = recipe.train.tokens = std::nullopt;
    recipe.train.epochs = std::nullopt;
  }
  if (!overridden.data.train.empty() && overridden.data.mixture.empty()) {
    recipe.data.mixture.clear();
    recipe.data.weights.clear();
  }
  if (!overridden.data.mixture.empty()) recipe.data.train.clear();
  if (overridden.optimizer.requested_clip_norm > 0) recipe.optimizer.clip_value = 0;
  if (overridden.optimizer.clip_value > 0) recipe.optimizer.requested_clip_norm.reset();
  // A weights file has no config, so model.from and model.config can be combined in that case.
  const auto is_model_repository = [](const std::string& from) {
    std::error_code error;
    return !from.empty() && !is_regular_file(io::expand_home(from), error);
  };
  if (is_model_repository(overridden.model.from)) recipe.model.config = "";
  if (!overridden.model.config.empty() && is_model_repository(recipe.model.from))
    recipe.model.from = "";
}

// An option that can have no effect must be left at its default.
void validate_unused_options(Recipe& recipe) {
  const auto values = recipe.bind_options().get_immutable_values();
  std::map<std::string, std::string> unused_options = recipe.optimizer.get_unused_options();
  if (recipe.start.from.empty()) unused_options["start.reset"] = "it needs start.from";
  for (const auto& [key, value] : values) {
    if (key.starts_with("first_stage.") && recipe.first_stage.fraction == 0) {
      unused_options[key] = "it needs first_stage.share";
    }
    if (key.starts_with("lora.") && recipe.lora.rank == 0)
      unused_options[key] = "it needs lora.rank";
    if (key.starts_with("schedule.") && recipe.optimizer.relative_step) {
      unused_options[key] = "optimizer.relative_step replaces the schedule";
    }
  }
  unused_options.merge(recipe.schedule.get_unused_options());
  unused_options.merge(recipe.swarm.get_unused_options());
  const auto default_values = Recipe().bind_options().get_immutable_values();
  for (const auto& [key, reason] : unused_options) {
    if (values.at(key) == default_values.at(key)) continue;
    recipe.throw_config_error(
        std::format("{} is {}, which has no effect: {}. Remove it", key, values.at(key), reason));
  }
}

void validate_schedule_options(const Recipe& recipe) {
  const Strings components = {"optimizer", "schedule", "step", "data"};
  for (const std::string& component : recipe.start.reset) {
    if (std::ranges::contains(components, component)) continue;
    recipe.throw_config_error(
        std::format("start.reset contains '{}'; choose from {}", component, join(components)));
  }
  const FirstStageOptions& stage = recipe.first_stage;
  if (stage.fraction > 0 && !recipe.train.steps) {
    recipe.throw_config_error(
        "first_stage.share is a fraction of the steps; set the run's length with train.steps");
  }
  if (stage.fraction > 0 && !stage.batch_size && !stage.sequence_length) {
    recipe.throw_config_error(
        "the first stage is identical to the main stage; set first_stage.batch or "
        "first_stage.length");
  }
  if (recipe.optimizer.requested_clip_norm > 0 && recipe.optimizer.clip_value > 0) {
    recipe.throw_config_error(
        "optimizer.clip_norm and optimizer.clip_value are both set; keep one");
  }
  if (recipe.optimizer.adamw_lr > 0 && recipe.optimizer.lr == 0) {
    recipe.throw_config_error(
        "optimizer.adamw_lr follows the schedule of optimizer.lr, which is 0; raise it");
  }
}

void validate_recipe(const Recipe& recipe) {
  const TrainOptions& train = recipe.train;
  for (const auto& [key, values] : recipe.model.set) {
    if (key == "set" || values.size() > 1) {
      recipe.throw_config_error("model.set must map each name to one value, such as {n_layer: 2}");
    }
  }
  if (train.steps.has_value() + train.epochs.has_value() + train.tokens.has_value() > 1) {
    recipe.throw_config_error("set only one of train.steps, train.epochs and train.tokens");
  }
}

}  // namespace

bool StartOptions::resets(const std::string& component) const {
  return std::ranges::contains(reset, component);
}

Options Recipe::bind_options() {
  Options options;
  options.set_unknown_key_advice(find_foreign_key_advice);
  register_options(model, options);
  lora.register_options(options);
  register_options(start, options);
  options
      .add("tokenizer", tokenizer,
           "Tokenizer: a hub id, a directory, a file or `bytes`. By default the model's, or "
           "`bytes` for a config whose vocab_size is 257.")
      .allow_change_on_resume();
  data.register_options(options);
  register_options(train, options);
  register_options(first_stage, options);
  optimizer.register_options(options);
  schedule.register_options(options);
  parallel.register_options(options);
  swarm.register_options(options);
  eval.register_options(options);
  checkpoint.register_options(options);
  log.register_options(options);
  options
      .add("sample.prompt", sample.prompt,
           "Prompt of the generated sample: text to continue, or for a chat model, a user message.")
      .allow_change_on_resume();
  options
      .add("sample.tokens", sample.tokens,
           "Maximum number of tokens in the sample that is generated at each validation; 0 for no "
           "sample.")
      .at_least(0)
      .allow_change_on_resume();
  options
      .add("sample.images", sample.images,
           "For DALL-E: number of images to generate for each line of `sample.prompt` at each "
           "validation.")
      .at_least(0)
      .at_most(256)
      .allow_change_on_resume();
  options.add("output", output, "Output directory of the run, or an `s3://` or `gs://` URL.")
      .allow_change_on_resume();
  return options;
}

optim::ShardingConfig get_sharding_config(const Recipe& recipe,
                                          const distributed::DeviceMesh& mesh) {
  return {mesh, recipe.parallel.shard_optimizer && mesh.data.size() > 1};
}

c10::ScalarType get_reduce_dtype(const Recipe& recipe) {
  return recipe.parallel.reduce_dtype == distributed::ParallelOptions::ReduceDtype::kFloat32
             ? c10::kFloat
             : c10::kBFloat16;
}

std::string Recipe::to_redacted_yaml() const {
  Recipe copy = *this;
  std::vector<Strings*> lists = {&copy.data.train, &copy.eval.tasks};
  for (NamedStrings* sets : {&copy.data.mixture, &copy.data.validation}) {
    for (auto& [name, list] : *sets) lists.push_back(&list);
  }
  for (Strings* list : lists) std::ranges::transform(*list, list->begin(), io::redact_secrets);
  return "# Tandem " TANDEM_VERSION "\n" + copy.bind_options().to_yaml();
}

void Recipe::throw_config_error(const std::string& message) const {
  throw UserError("{}: {}", source, message);
}

Recipe load_recipe(const std::string& path, const Strings& overrides) {
  return parse_recipe(path.empty() ? "" : io::read_file(path, kMaxYamlBytes), path, overrides);
}

Recipe parse_recipe(const std::string& yaml, const std::string& path, const Strings& overrides) {
  Recipe recipe;
  recipe.source = path.empty() ? "command line" : path;
  Options options = recipe.bind_options();
  options.read(yaml, recipe.source);
  clear_overridden_alternatives(recipe, overrides);
  for (const std::string& assignment : overrides) options.assign(assignment);
  recipe.train.batch_size = recipe.train.requested_batch_size.value_or(recipe.train.batch_size);
  expand_paths(recipe, path);
  validate_recipe(recipe);
  validate_schedule_options(recipe);
  validate_unused_options(recipe);
  return recipe;
}

}  // namespace tandem::train
