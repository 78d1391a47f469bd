#include <algorithm>
#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/file.h"
#include "tandem/tools/translate/scripts.h"

namespace tandem::translate {
namespace {

using enum Flag::Kind;
using Value = RecipeBuilder::Value;

// The script's JSON config. It tracks the keys that were read, so that the rest can be reported.
class ScriptConfig {
 public:
  explicit ScriptConfig(std::string path) : path_(std::move(path)), values_(io::read_json(path_)) {
    if (!values_.is_object()) throw UserError("{} must contain a JSON object of settings", path_);
  }

  bool contains(const std::string& key) const { return values_.contains(key); }

  int64_t get_integer(const std::string& key, int64_t min_value = 1) {
    const auto& value = get_required(key);
    if (!value.is_number_integer() || value < min_value || value > 1e15) {
      throw_config_error(key, std::format("an integer, at least {}", min_value));
    }
    return value;
  }

  double get_number(const std::string& key) {
    if (!get_required(key).is_number()) throw_config_error(key, "a number");
    return values_[key];
  }

  std::string get_string(const std::string& key, const Strings& choices = {}) {
    if (!get_required(key).is_string()) throw_config_error(key, "text");
    if (!choices.empty() && !std::ranges::contains(choices, values_[key].get<std::string>())) {
      throw_config_error(key, "one of " + join(choices));
    }
    return values_[key];
  }

  Strings get_strings(const std::string& key) {
    const auto& value = get_required(key);
    if (!value.is_array() || !std::ranges::all_of(value, &nlohmann::json::is_string))
      throw_config_error(key, "a list of names");
    return value;
  }

  std::map<std::string, std::string> get_string_map(const std::string& key) {
    const auto& value = get_required(key);
    if (!value.is_object() || !std::ranges::all_of(value, &nlohmann::json::is_string)) {
      throw_config_error(key, "an object from names to .index files");
    }
    return value;
  }

  // Adds a warning for those of `keys` that are present and were not read.
  void warn_if_unread(const Strings& keys, const std::string& reason, RecipeBuilder& builder) {
    Strings found;
    for (const std::string& key : keys) {
      if (contains(key) && read_keys_.insert(key).second) found.push_back(quote(key));
    }
    if (!found.empty()) builder.add_warning(join(found), reason);
  }

  Strings get_keys() const {
    Strings all_keys;
    for (const auto& item : values_.items()) all_keys.push_back(item.key());
    return all_keys;
  }

  [[noreturn]] void throw_config_error(const std::string& key, const std::string& expected) const {
    throw UserError("{}: {} is {}; it must be {}", path_, key, values_[key].dump(), expected);
  }

 private:
  const nlohmann::json& get_required(const std::string& key) {
    if (!contains(key))
      throw UserError("{} has no {}, which train.py needs too; add it", path_, key);
    read_keys_.insert(key);
    return values_[key];
  }

  std::string path_;
  nlohmann::json values_;
  std::set<std::string> read_keys_;
};

void add_model(ScriptConfig& config, bool is_gated, RecipeBuilder& builder) {
  const int64_t hidden_size = config.get_integer("d_model"),
                head_count = config.get_integer("n_heads");
  const bool has_explicit_head_size = is_gated && config.contains("d_head");
  if (!has_explicit_head_size && hidden_size % head_count != 0)
    config.throw_config_error("n_heads", "a divisor of d_model");
  const int64_t head_size =
      has_explicit_head_size ? config.get_integer("d_head") : hidden_size / head_count;
  const std::string position_embedding =
      is_gated ? "rotary" : config.get_string("pe", {"fixed", "rotary", "t5"});
  const std::string norm =
      is_gated
          ? "layernorm"
          : config.get_string("norm", {"layernorm", "layernorm-desync", "layernorm-nobias",
                                       "rmsnorm", "rmsnorm-bias", "scalenorm", "scalenorm-bias"});
  Value rotary_dim;
  if (position_embedding == "rotary") {
    rotary_dim =
        config.contains("pe_rotary_dims") ? config.get_integer("pe_rotary_dims") : head_size;
  }
  builder.add("model", {{"set",
                         {{"model_type", "gptj"},
                          {"n_layer", config.get_integer("layers")},
                          {"n_embd", hidden_size},
                          {"n_head", head_count},
                          {"head_dim", has_explicit_head_size ? Value(head_size) : Value()},
                          {"n_positions", config.get_integer("seq")},
                          {"vocab_size", config.get_integer("n_vocab")},
                          {"norm", norm},
                          {"position_embedding", position_embedding},
                          {"rotary_dim", rotary_dim},
                          {"block", is_gated ? "gated" : "parallel"},
                          {"z_loss", 1e-4},
                          {"embedding_bias", true},
                          {"init", "mesh"}}},
                        {"dropout", 0}});
  builder.add("tokenizer", kGpt2);
  config.warn_if_unread({"pe", "norm"}, "--version 2 always has rotary positions and layernorm",
                        builder);
  config.warn_if_unread({"pe_rotary_dims"}, "the positions are not rotary", builder);
  config.warn_if_unread({"d_head"}, "only --version 2 reads it", builder);
  if (norm == "layernorm-desync")
    builder.add_warning("\"norm\"", "with no shards, it is plain layernorm");
}

void add_data(ScriptConfig& config, RecipeBuilder& builder) {
  Value sets;
  for (const auto& [name, index] : config.get_string_map("val_set")) sets[name] = "data/" + index;
  // The records contain documents that are already concatenated, and the script reads them in
  // order.
  builder.add("data", {{"train", "data/" + config.get_string("train_set")},
                       {"validation", sets},
                       {"holdout", sets.empty() ? Value(0) : Value()},
                       {"format", "tfrecord"},
                       {"length", config.get_integer("seq")},
                       {"isolate_documents", false},
                       {"shuffle", false}});
}

void add_training(ScriptConfig& config, const Devices& devices, RecipeBuilder& builder) {
  if (devices.requested_count)
    config.warn_if_unread({"tpu_size"}, "the specified device count replaces it", builder);
  const int64_t device_count =
      devices.requested_count ? *devices.requested_count : config.get_integer("tpu_size");
  const int64_t cores_per_replica = config.get_integer("cores_per_replica");
  if (device_count % cores_per_replica != 0) {
    config.throw_config_error("cores_per_replica",
                              std::format("a divisor of the device count, {}", device_count));
  }
  const int64_t global_micro_batch_size =
      multiply_counts({config.get_integer("per_replica_batch"), device_count / cores_per_replica});
  const auto* const accumulation_key = "gradient_accumulation_steps";
  builder.add("train", {{"steps", config.get_integer("total_steps")},
                        {"batch", multiply_counts({global_micro_batch_size,
                                                   config.contains(accumulation_key)
                                                       ? config.get_integer(accumulation_key)
                                                       : 1})},
                        {"precision", "bf16"}});
  builder.add_warning("\"cores_per_replica\"",
                      std::format("it counts towards train.batch; for the same layout, add "
                                  "parallel.processes={} parallel.tensor={}",
                                  device_count, cores_per_replica));

  builder.add("optimizer", {{"name", "adamw"},
                            {"lr", config.get_number("lr")},
                            {"weight_decay", config.get_number("weight_decay")},
                            {"clip_norm", 1}});
  const int64_t warmup = config.get_integer("warmup_steps", 0);
  builder.add("schedule", {{"name", "cosine"},
                           {"warmup", warmup},
                           {"steps", warmup + config.get_integer("anneal_steps")},
                           {"end_lr", config.get_number("end_lr")}});
  builder.add(
      "eval",
      {{"every", config.get_integer("val_every")},
       {"limit", multiply_counts({config.get_integer("val_batches"), global_micro_batch_size})}});
  builder.add("checkpoint", {{"every", config.get_integer("ckpt_every")},
                             {"keep_last", 3},
                             {"keep_every", config.get_integer("keep_every")},
                             {"keep_best", false}});
  builder.add("log", {{"every", 1}});
}

}  // namespace

void translate_gptj(const Strings& arguments, const Devices& devices, RecipeBuilder& builder) {
  const ParsedArguments args({{"--tpu", kString},
                              {"--tpu_region", kString},
                              {"--preemptible", kSwitch},
                              {"--config", kString},
                              {"--new", kSwitch},
                              {"--version", kInteger, 1, {"1", "2"}}},
                             arguments);
  if (args["--config"].is_null()) throw UserError("train.py needs --config; pass its JSON file");
  args.warn_if_set({"--tpu", "--tpu_region", "--preemptible"},
                   "Tandem starts no TPU, and trains on the machine that it runs on", builder);
  args.warn_if_set({"--new"}, "use `tandem train --restart`, which moves the earlier run aside",
                   builder);

  ScriptConfig config(args["--config"].get<std::string>());
  add_model(config, /*is_gated=*/args["--version"] == 2, builder);
  add_data(config, builder);
  add_training(config, devices, builder);
  builder.add("output", "runs/" + config.get_string("model_dir"));

  config.warn_if_unread(
      {"bucket"}, "to save there and not on this machine, put gs://BUCKET/ in `output`", builder);
  if (config.contains("eval_harness_tasks"))
    builder.add("eval", {{"tasks", config.get_strings("eval_harness_tasks")}});
  for (const auto& [key, recipe_key] :
       {std::pair("wandb_project", "project"), {"name", "name"}, {"comment", "notes"}}) {
    if (config.contains("wandb_project") && config.contains(key))
      builder.add("log", {{"wandb", {{recipe_key, config.get_string(key)}}}});
  }
  config.warn_if_unread({"name", "comment"},
                        "these label a run in W&B; set log.wandb.project to report there", builder);
  config.warn_if_unread({"early_cast", "early_collect"},
                        "Tandem always keeps a bf16 copy of the weights", builder);
  config.warn_if_unread({"bf16_optimizer"},
                        "moments are float32; optimizer.bits: 8 makes them smaller", builder);
  config.warn_if_unread(config.get_keys(), "train.py does not read this", builder);
}

}  // namespace tandem::translate
