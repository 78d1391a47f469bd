#include "tandem/core/error.h"
#include "tandem/io/file.h"
#include "tandem/tools/translate/scripts.h"

namespace tandem::translate {
namespace {

using enum Flag::Kind;
using Value = RecipeBuilder::Value;

// Constants of the script.
constexpr int64_t kValidationBatches = 1000, kSaveInterval = 50000;

std::vector<Flag> make_stories_flags() {
  return {{"experiment", kString},
          {"--lr", kNumber, 5e-5},
          {"--seed", kInteger, 0},
          {"--model_type", kString, "m", {"b0", "b1", "m"}},
          {"--iterations", kInteger, 425001},
          {"--dataset", kString, "wp", {"wp", "wi"}},
          {"--warmup", kInteger, 5000},
          {"--batch-sizes", kIntegers, {2, 1}},
          {"--seq-lens", kIntegers, {512, 1024}},
          {"--switch-time", kNumber, 0},
          {"--data-dir", kString, "data"},
          {"--out-dir", kString, "out"},
          {"--load", kString, ""},
          {"--world-size", kInteger},
          {"--rank", kInteger},
          {"--dist-url", kString},
          {"--dist-backend", kString},
          {"--workers", kInteger},
          {"--fp16", kSwitch}};
}

std::string join_escaped_path(const io::Path& directory, const std::string& name) {
  return escape_path(directory / name);
}

void add_stories_model(const ParsedArguments& args, RecipeBuilder& builder) {
  const std::string load = args["--load"];
  if (load.empty()) {
    builder.add("model", {{"from", kGpt2}});
    return;
  }
  builder.add(
      "model",
      {{"from", load == "none" ? Value() : Value(join_escaped_path(load, "model_latest.pt"))},
       {"config", kGpt2}});
  builder.add("tokenizer", kGpt2);
}

void add_stories_data(const ParsedArguments& args, RecipeBuilder& builder) {
  const bool is_writing_prompts = args["--dataset"] == "wp";
  const std::string corpus = join_escaped_path(args["--data-dir"].get<std::string>(),
                                               is_writing_prompts ? "writingPrompts" : "wikiPlots");
  builder.add("data", {{"train", corpus + "/train"},
                       {"validation", corpus + "/valid"},
                       {"format", is_writing_prompts ? "writing_prompts" : "wikiplots"},
                       {"objective", "story"},
                       {"story", args["--model_type"]},
                       {"length", args["--seq-lens"][1]}});
  builder.add_warning(
      "data",
      "it is shuffled, and short stories are packed into one sequence; start-up prints how many");
}

void add_stages(const ParsedArguments& args, const Devices& devices, RecipeBuilder& builder) {
  const Value &batch_sizes = args["--batch-sizes"], &first_stage_fraction = args["--switch-time"];
  const int64_t world_size = get_device_count(devices);
  builder.add("train", {{"steps", args["--iterations"]},
                        {"batch", multiply_counts({batch_sizes[1], world_size})},
                        {"seed", args["--seed"]}});
  if (first_stage_fraction != 0) {
    builder.add("first_stage", {{"share", first_stage_fraction},
                                {"batch", multiply_counts({batch_sizes[0], world_size})},
                                {"length", args["--seq-lens"][0]}});
  } else {
    args.warn_if_set({"--batch-sizes", "--seq-lens"},
                     "with no --switch-time, only the last value counts", builder);
  }
  if (world_size > 1) {
    builder.add_warning(
        "train.batch",
        "its sequences all differ, whereas the script uses the same ones on each device");
  }
}

}  // namespace

void translate_stories(const Strings& arguments, const Devices& devices, RecipeBuilder& builder) {
  const Strings default_arguments = {"test",       "--batch-sizes", "2",    "2",
                                     "--seq-lens", "512",           "1024", "--fp16"};
  const ParsedArguments args(make_stories_flags(),
                             arguments.empty() ? default_arguments : arguments);
  builder.add_warning("The arguments",
                      arguments.empty()
                          ? "none were passed, so those written in the script apply"
                          : "the script ignores them for ones written in it; here they count");
  if (args["experiment"].is_null()) {
    throw UserError(
        "train_dist_apex.py needs the experiment's name; pass it as the first argument");
  }
  for (const char* flag : {"--batch-sizes", "--seq-lens"}) {
    if (args[flag].size() == 2) continue;
    throw UserError("{} is {}; pass two values, one for each stage", flag, args[flag].dump());
  }
  add_stories_model(args, builder);
  add_stories_data(args, builder);
  add_stages(args, devices, builder);

  // The defaults of the AdamW that transformers once had.
  builder.add("optimizer", {{"name", "adamw"},
                            {"lr", args["--lr"]},
                            {"eps", 1e-6},
                            {"weight_decay", 0},
                            {"clip_norm", 0}});
  builder.add_warning("optimizer.eps",
                      "it is added after Adam's bias correction, and in the script before it");
  const bool is_constant = args["--warmup"] == -1;
  builder.add("schedule", {{"name", is_constant ? "constant" : "linear"},
                           {"warmup", is_constant ? Value(0) : args["--warmup"]}});
  builder.add("eval", {{"limit", multiply_counts({kValidationBatches, args["--batch-sizes"][1]})}});
  builder.add("checkpoint", {{"every", kSaveInterval}});
  builder.add_warning("checkpoint.every",
                      "the script saves and validates after each epoch instead");
  builder.add("log", {{"every", 1}});
  builder.add("output",
              join_escaped_path(args["--out-dir"].get<std::string>(), args["experiment"]));

  args.warn_if_set(
      {"--world-size", "--rank", "--dist-url", "--dist-backend"},
      "set parallel.processes and parallel.hosts; the device count is that of all machines",
      builder);
  args.warn_if_set({"--workers"}, "the data is tokenized once, on all cores", builder);
  args.warn_if_set({"--fp16"},
                   "the script ignores it; train.precision selects bf16 or fp16 for the device",
                   builder);
}

}  // namespace tandem::translate
