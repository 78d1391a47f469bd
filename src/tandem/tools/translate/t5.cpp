#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/io/file.h"
#include "tandem/tools/translate/scripts.h"

namespace tandem::translate {
namespace {

using enum Flag::Kind;
using Value = RecipeBuilder::Value;

constexpr auto kDefaultModelClass = "transformers:T5ForConditionalGeneration";

std::vector<Flag> make_t5_flags() {
  return {// TrainerArgs.
          {"--model_path", kString},
          {"--log_interval", kInteger},
          {"--valid_interval", kInteger},
          {"--save_interval", kInteger, 0},
          {"--save_best", kBoolean, false},
          {"--use_generate_on_valid", kBoolean},
          {"--init_checkpoint", kString},
          {"--skip_used_data", kBoolean},
          {"--reset_lr", kBoolean},
          {"--reset_iteration", kBoolean},
          {"--reset_optimizer", kBoolean},
          {"--lr", kNumber},
          {"--batch_size", kInteger, 1},
          {"--iters", kInteger, 1},
          {"--gradient_accumulation_steps", kInteger, 1},
          {"--fp16", kBoolean, false},
          {"--fp16_allreduce", kBoolean},
          {"--apex_opt_lvl", kString},
          {"--min_loss_scale", kNumber},
          {"--max_loss_scale", kNumber},
          {"--clip_grad_norm", kNumber},
          {"--clip_grad_value", kNumber},
          {"--early_stopping_patience", kInteger},
          {"--lr_scheduler",
           kString,
           nullptr,
           {"linear", "cosine", "cosine_with_restarts", "polynomial", "constant",
            "constant_with_warmup", "inverse_sqrt"}},
          {"--num_warmup_steps", kInteger, 0},
          {"--num_training_steps", kInteger},
          {"--use_lr_drop", kBoolean, false},
          {"--lr_drop_factor", kNumber, 0.1},
          {"--lr_drop_patience", kInteger, 10},
          {"--lr_drop_threshold", kNumber, 1e-4},
          {"--lr_drop_threshold_mode", kString, "rel", {"rel", "abs"}},
          {"--lr_drop_cooldown", kInteger, 0},
          {"--lr_drop_min_lr", kNumber, 0},
          {"--lr_drop_eps", kNumber},
          {"--optimize_metric", kString},
          {"--optimize_mode", kString},
          // The script's own.
          {"--data_path", kString},
          {"--valid_data_path", kString},
          {"--working_dir", kString, ""},
          {"--base_model", kString, "t5-base"},
          {"--model_cfg", kString},
          {"--model_cls", kString, kDefaultModelClass},
          {"--input_seq_len", kInteger, 128},
          {"--target_seq_len", kInteger, 128},
          {"--vocab", kString},
          {"--task", kString, "span_corruption", {"span_corruption", "prefix_lm"}},
          {"--optimizer", kString, "AdamW", {"AdamW", "Adafactor", "Adam", "FusedAdam"}},
          {"--weight_decay", kNumber, 0},
          {"--scale_parameter", kSwitch, false},
          {"--relative_step", kSwitch, false},
          {"--warmup_init", kSwitch, false}};
}

// The script starts by changing to its working directory.
io::Path resolve_in_working_dir(const ParsedArguments& args, const io::Path& path) {
  return io::expand_home(args["--working_dir"]) / path;
}

Value get_file_path(const ParsedArguments& args, const std::string& flag) {
  if (args[flag].is_null()) return {};
  return escape_path(resolve_in_working_dir(args, args[flag].get<std::string>()));
}

Value get_shard_glob(const ParsedArguments& args, const std::string& flag) {
  if (args[flag].is_null()) return {};
  return io::Path(escape_glob(resolve_in_working_dir(args, io::expand_home(args[flag])))) /
         "*.jsonl";
}

bool has_validation_data(const ParsedArguments& args) {
  return !args["--valid_data_path"].is_null();
}

void add_t5_model(const ParsedArguments& args, RecipeBuilder& builder) {
  std::string base = args["--base_model"];
  std::error_code error;
  if (const io::Path directory = resolve_in_working_dir(args, base);
      is_directory(directory, error)) {
    base = escape_path(directory);
  } else if (std::ranges::contains(Strings{"t5-small", "t5-base", "t5-large", "t5-3b", "t5-11b"},
                                   base)) {
    base = "google-t5/" + base;
  }
  const Value config = get_file_path(args, "--model_cfg"),
              vocabulary = get_file_path(args, "--vocab");
  builder.add("model", {{"from", get_file_path(args, "--init_checkpoint")},
                        {"config", config.is_null() ? Value(base) : config}});
  builder.add("tokenizer", vocabulary.is_null() ? Value(base) : vocabulary);
  if (config.is_null() || vocabulary.is_null()) {
    builder.add_warning("--base_model", "as in the script, its weights are not loaded");
  } else {
    args.warn_if_set({"--base_model"}, "--model_cfg and --vocab replace it", builder);
  }
  if (vocabulary.is_null()) {
    builder.add_warning("--vocab",
                        "not set, so --base_model's replaces vocabs/sentencepiece.model");
  }
  if (args["--model_cls"] != kDefaultModelClass) {
    args.warn_if_set({"--model_cls"},
                     "the recipe trains transformers' T5; docs/internals/adding-a-model.md shows "
                     "how to train your own",
                     builder);
  }
  args.warn_if_set(
      {"--init_checkpoint"},
      "only its weights are read, so the optimizer, the schedule and the step are reset", builder);
  args.warn_if_set({"--reset_lr", "--reset_iteration", "--reset_optimizer", "--skip_used_data"},
                   "only a Tandem checkpoint's state can be kept, with start.from and start.reset",
                   builder);
}

void add_t5_data(const ParsedArguments& args, RecipeBuilder& builder) {
  builder.add("data", {{"train", get_shard_glob(args, "--data_path")},
                       {"validation", get_shard_glob(args, "--valid_data_path")},
                       {"holdout", has_validation_data(args) ? Value() : Value(0)},
                       {"parse_special_tokens", false},
                       {"objective", args["--task"]},
                       {"length", args["--input_seq_len"]},
                       {"target_length", args["--target_seq_len"]}});
  if (args["--task"] == "prefix_lm") {
    builder.add_warning(
        "--task",
        "short examples are packed into one sequence; start-up prints how many a step has");
  } else {
    builder.add("data", {{"isolate_documents", false}});
  }
  if (args["--data_path"].is_null()) builder.add_warning("--data_path", "not set; set data.train");
}

void add_optimizer(const ParsedArguments& args, RecipeBuilder& builder) {
  const bool is_adafactor = args["--optimizer"] == "Adafactor";
  if (args["--optimizer"] == "Adam" && args["--weight_decay"] != 0) {
    throw UserError(
        "--optimizer Adam adds --weight_decay to the gradient, which Tandem does not; use AdamW");
  }
  const Value &norm = args["--clip_grad_norm"], &value = args["--clip_grad_value"];
  if (!norm.is_null() && !value.is_null()) {
    throw UserError("the script rejects --clip_grad_norm with --clip_grad_value; keep one");
  }
  builder.add("optimizer", {{"name", is_adafactor ? "adafactor" : "adamw"},
                            {"lr", args["--lr"]},
                            {"weight_decay", args["--weight_decay"]},
                            {"clip_norm", norm.is_null() ? Value(0) : norm},
                            {"clip_value", value}});
  if (args["--weight_decay"] != 0) {
    builder.add_warning("--weight_decay",
                        "the script decays norm weights too, and Tandem does not");
  }
  for (const std::string key : {"scale_parameter", "relative_step", "warmup_init"}) {
    if (is_adafactor) builder.add("optimizer", {{key, args["--" + key]}});
    if (!is_adafactor) args.warn_if_set({"--" + key}, "only Adafactor reads it", builder);
  }
}

void add_schedule(const ParsedArguments& args, RecipeBuilder& builder) {
  const bool is_relative_step = args["--optimizer"] == "Adafactor" && args["--relative_step"];
  const bool uses_plateau = args["--use_lr_drop"],
             has_scheduler = !args["--lr_scheduler"].is_null();
  if (is_relative_step && (!args["--lr"].is_null() || has_scheduler || uses_plateau)) {
    throw UserError(
        "--relative_step sets the learning rate; remove --lr, --lr_scheduler and --use_lr_drop");
  }
  if (uses_plateau && (has_scheduler || !has_validation_data(args))) {
    throw UserError(
        "--use_lr_drop needs --valid_data_path, and no --lr_scheduler, as in the script");
  }
  if (!is_relative_step && args["--lr"].is_null()) {
    builder.add_warning("--lr", "not set, which the script fails on; Tandem's default applies");
  }
  const std::string name = has_scheduler ? args["--lr_scheduler"].get<std::string>() : "constant";
  const bool has_warmup = name != "constant";
  const bool has_end_step = has_warmup && name != "constant_with_warmup" && name != "inverse_sqrt";
  if (!is_relative_step) {
    builder.add("schedule", {{"name", name == "constant_with_warmup" ? "constant" : name},
                             {"warmup", has_warmup ? args["--num_warmup_steps"] : Value(0)},
                             {"steps", has_end_step ? args["--num_training_steps"] : Value()},
                             {"end_lr", name == "polynomial" ? Value(1e-7) : Value()}});
  }
  if (!has_warmup)
    args.warn_if_set({"--num_warmup_steps"}, "this schedule has no warm-up", builder);
  if (!has_end_step)
    args.warn_if_set({"--num_training_steps"}, "this schedule has no end", builder);
  if (name == "cosine" && args["--num_training_steps"] < args["--iters"]) {
    args.warn_if_set({"--num_training_steps"},
                     "after it the rate stays at 0, where the script's rises again", builder);
  }

  for (const std::string key :
       {"factor", "patience", "threshold", "threshold_mode", "cooldown", "min_lr"}) {
    const std::string flag = "--lr_drop_" + key;
    if (uses_plateau)
      builder.add("schedule",
                  {{"name", "plateau"}, {key == "min_lr" ? "end_lr" : key, args[flag]}});
    if (!uses_plateau) args.warn_if_set({flag}, "only --use_lr_drop reads it", builder);
  }
  args.warn_if_set({"--lr_drop_eps"}, "it is always 1e-8", builder);
}

void add_outputs(const ParsedArguments& args, RecipeBuilder& builder) {
  const Value& interval =
      args[args["--valid_interval"].is_null() ? "--log_interval" : "--valid_interval"];
  if (has_validation_data(args)) {
    // The script stops once more validations than its patience have failed to improve.
    const Value& patience = args["--early_stopping_patience"];
    builder.add("eval",
                {{"every", interval},
                 {"limit", 0},
                 {"patience", patience.is_null() ? Value() : Value(patience.get<int64_t>() + 1)}});
  } else {
    args.warn_if_set({"--valid_interval", "--early_stopping_patience", "--save_best"},
                     "there is no --valid_data_path", builder);
  }
  builder.add("checkpoint", {{"every", args["--save_interval"]},
                             {"keep_every", args["--save_interval"]},
                             {"keep_best", args["--save_best"]}});
  if (args["--log_interval"] > 0) builder.add("log", {{"every", args["--log_interval"]}});
  if (args["--log_interval"] <= 0)
    args.warn_if_set({"--log_interval"}, "a run always logs", builder);
  builder.add("output", get_file_path(args, "--model_path"));
  if (args["--model_path"].is_null()) builder.add_warning("--model_path", "not set; set output");
  args.warn_if_set({"--optimize_metric", "--optimize_mode"}, "the best is always the lowest loss",
                   builder);
  args.warn_if_set({"--use_generate_on_valid"}, "validation measures only the loss", builder);
}

}  // namespace

void translate_t5(const Strings& arguments, const Devices& devices, RecipeBuilder& builder) {
  const ParsedArguments args(make_t5_flags(), arguments);
  add_t5_model(args, builder);
  add_t5_data(args, builder);
  builder.add(
      "train",
      {{"steps", args["--iters"]},
       {"batch", multiply_counts({args["--batch_size"], args["--gradient_accumulation_steps"],
                                  get_device_count(devices)})},
       {"precision", args["--fp16"] ? "auto" : "fp32"}});
  if (args["--fp16"])
    builder.add_warning("--fp16", "bf16 is used where it is supported, as T5 overflows fp16");
  args.warn_if_set({"--apex_opt_lvl", "--min_loss_scale", "--max_loss_scale"},
                   "weights are always float32, and the loss scale is dynamic", builder);
  if (args["--fp16_allreduce"] == true) {
    builder.add("parallel", {{"transport", "bf16"}});
    builder.add_warning("--fp16_allreduce",
                        "gradients are communicated in bf16, which cannot overflow");
  }
  add_optimizer(args, builder);
  add_schedule(args, builder);
  add_outputs(args, builder);
}

}  // namespace tandem::translate
