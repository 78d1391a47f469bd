#include <ranges>

#include "tandem/tools/translate/scripts.h"

namespace tandem::translate {
namespace {

using enum Flag::Kind;
using Value = RecipeBuilder::Value;

const Strings kMatchmakingFlags = {
    "--averaging_expiration", "--averaging_timeout",      "--min_refresh_period",
    "--max_refresh_period",   "--default_refresh_period", "--expected_drift_peers",
    "--expected_drift_rate",  "--performance_ema_alpha",  "--target_group_size",
    "--metadata_expiration",  "--statistics_expiration",  "--batch_size_lead"};
// The script's, and some of transformers' TrainingArguments.
const Strings kUnusedFlags = {"--per_device_eval_batch_size",
                              "--gradient_accumulation_steps",
                              "--pad_to_multiple_of",
                              "--dataloader_num_workers",
                              "--fp16_opt_level",
                              "--logging_steps",
                              "--logging_dir",
                              "--max_steps",
                              "--save_steps",
                              "--cache_dir",
                              "--train_key"};
const Strings kUnusedSwitches = {"--fp16", "--do_train", "--logging_first_step",
                                 "--overwrite_output_dir"};

std::vector<Flag> make_sahajbert_flags() {
  std::vector<Flag> flags = {{"--experiment_prefix", kString},
                             {"--initial_peers", kStrings},
                             {"--use_ipfs", kBoolean},
                             {"--host_maddrs", kStrings},
                             {"--announce_maddrs", kStrings},
                             {"--client_mode", kBoolean, false},
                             {"--bandwidth", kNumber, 100},
                             {"--target_batch_size", kInteger, 16384},
                             {"--backup_every_steps", kInteger, 10},
                             {"--tokenizer_path", kString, "tokenizer/tokenizer"},
                             {"--config_path", kString, "model.json"},
                             {"--per_device_train_batch_size", kInteger},
                             {"--seq_length", kInteger, 512},
                             {"--learning_rate", kNumber, 0.005},
                             {"--total_steps", kInteger, 15625},
                             {"--warmup_steps", kInteger, 3125},
                             {"--adam_beta1", kNumber, 0.9},
                             {"--adam_beta2", kNumber, 0.999},
                             {"--adam_epsilon", kNumber, 1e-6},
                             {"--weight_decay", kNumber, 0.01},
                             {"--max_grad_norm", kNumber, 1},
                             {"--clamp_value", kNumber, 10000},
                             {"--seed", kInteger, 42},
                             {"--save_total_limit", kInteger, 2},
                             {"--run_name", kString},
                             {"--output_dir", kString, "outputs"}};
  for (const std::string& name : kMatchmakingFlags) flags.push_back({name, kNumber});
  for (const std::string& name : kUnusedFlags) flags.push_back({name, kString});
  for (const std::string& name : kUnusedSwitches) flags.push_back({name, kBoolean});
  return flags;
}

// The first of a flag's multiaddrs that has a host and a fixed TCP port, as HOST:PORT.
Value parse_multiaddr_flag(const ParsedArguments& args, const std::string& flag,
                           RecipeBuilder& builder) {
  for (const std::string multiaddr : args[flag]) {
    Strings parts;
    for (const auto part : std::views::split(multiaddr, '/'))
      parts.emplace_back(part.begin(), part.end());
    if (parts.size() < 5 || parts[3] != "tcp" || !(parse_integer(parts[4]) > 0)) continue;
    if (args[flag].size() > 1) builder.add_warning(flag, "only " + quote(multiaddr) + " is used");
    return (parts[1] == "ip6" ? "[" + parts[2] + "]" : parts[2]) + ":" + parts[4];
  }
  args.warn_if_set({flag}, "a peer listens only on a fixed TCP port; set swarm.listen", builder);
  return {};
}

void add_swarm(const ParsedArguments& args, RecipeBuilder& builder) {
  builder.add("swarm", {{"codec", "size_adaptive"}, {"bandwidth", args["--bandwidth"]}});
  if (args["--client_mode"]) {
    args.warn_if_set({"--client_mode", "--host_maddrs", "--announce_maddrs"},
                     "a peer with no swarm.listen makes only outbound connections", builder);
  } else {
    builder.add("swarm", {{"listen", parse_multiaddr_flag(args, "--host_maddrs", builder)},
                          {"announce", parse_multiaddr_flag(args, "--announce_maddrs", builder)}});
  }
  builder.add_warning(
      "The swarm",
      "create it with `tandem swarm init DIRECTORY --recipe FILE`; volunteers need only an "
      "invitation, and `tandem swarm admit` replaces the Hugging Face authorizer");
  args.warn_if_set(
      {"--experiment_prefix", "--initial_peers", "--use_ipfs"},
      "an invitation names the swarm and its peers; Tandem cannot join one of hivemind's", builder);
  args.warn_if_set(kMatchmakingFlags,
                   "a leader assigns each step's sequences; swarm.timeout is the only limit",
                   builder);
}

}  // namespace

void translate_sahajbert(const Strings& arguments, const Devices& /*devices*/,
                         RecipeBuilder& builder) {
  const ParsedArguments args(make_sahajbert_flags(), arguments);
  const auto get_path = [&](const char* flag) {
    return escape_path(args[flag].get<std::string>());
  };
  builder.add("model", {{"config", get_path("--config_path")},
                        {"set", {{"model_type", "lean_albert"}, {"vocab_size", 32000}}}});
  builder.add_warning("model.set.vocab_size",
                      "the script makes it the tokenizer's size, which was 32,000");
  builder.add("tokenizer", get_path("--tokenizer_path"));
  builder.add("data",
              {{"mixture", {{"wikipedia", "data/wikipedia-bn"}, {"oscar", "data/oscar-bn"}}},
               {"weights", {{"wikipedia", 0.23}, {"oscar", 0.77}}},
               {"parse_special_tokens", false},
               {"objective", "masked"},
               {"length", args["--seq_length"]}});
  builder.add_warning("data.mixture",
                      "the script streams Bengali Wikipedia and OSCAR; put their hf:// URLs here");
  builder.add("train", {{"steps", args["--total_steps"]},
                        {"batch", args["--target_batch_size"]},
                        {"seed", args["--seed"]}});
  args.warn_if_set({"--per_device_train_batch_size"}, "each peer finds its own train.micro_batch",
                   builder);
  builder.add("optimizer", {{"name", "lamb"},
                            {"lr", args["--learning_rate"]},
                            {"beta1", args["--adam_beta1"]},
                            {"beta2", args["--adam_beta2"]},
                            {"eps", args["--adam_epsilon"]},
                            {"weight_decay", args["--weight_decay"]},
                            {"clip_norm", args["--max_grad_norm"]},
                            {"clamp", args["--clamp_value"]}});
  builder.add("schedule", {{"name", "linear"}, {"warmup", args["--warmup_steps"]}});
  add_swarm(args, builder);
  builder.add("checkpoint",
              {{"every", args["--backup_every_steps"]}, {"keep_last", args["--save_total_limit"]}});
  builder.add("log", {{"every", 1}});
  builder.add("output", get_path("--output_dir"));
  args.warn_if_set({"--run_name"},
                   "each peer chooses W&B for itself, with log.wandb.project and .name", builder);
  for (const Strings& names : {kUnusedFlags, kUnusedSwitches}) {
    args.warn_if_set(names, "it changes nothing that is trained", builder);
  }
}

}  // namespace tandem::translate
