#include "tandem/train/benchmark.h"

#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/core/strings.h"

namespace tandem::cli {
namespace {

struct BenchArguments {
  Strings positionals;
  int64_t step_count = 5;
  bool json = false;
};

void run_bench(BenchArguments arguments) {
  Strings& overrides = arguments.positionals;
  std::string recipe;
  if (!overrides.empty() &&
      (!overrides[0].contains('=') || std::filesystem::is_regular_file(overrides[0]))) {
    recipe = overrides[0];
    overrides.erase(overrides.begin());
  } else {
    overrides.insert(overrides.begin(), {"model.dropout=0", "train.batch=2"});
  }
  const train::BenchmarkResult benchmark =
      train::run_benchmark(train::load_recipe(recipe, overrides), arguments.step_count);

  if (arguments.json) {
    nlohmann::ordered_json result = {
        {"device", benchmark.device},          {"batch", benchmark.batch_size},
        {"length", benchmark.sequence_length}, {"micro_batch", benchmark.micro_batch_size},
        {"step_s", benchmark.step_seconds},    {"tokens_per_s", benchmark.tokens_per_second},
        {"peak_bytes", benchmark.peak_bytes}};
    if (benchmark.peak_flops) {
      result["peak_flops"] = *benchmark.peak_flops;
      result["share_of_peak"] = *benchmark.flops_utilization;
    }
    std::cout << result << '\n';
    return;
  }
  std::cout << std::format(
      "{}\n{} x {} tokens, micro-batch size {}: {:.4g} s per step, {} tokens/s, {}\n",
      benchmark.device, benchmark.batch_size, benchmark.sequence_length, benchmark.micro_batch_size,
      benchmark.step_seconds, format_integer(benchmark.tokens_per_second),
      format_bytes(benchmark.peak_bytes));
  if (benchmark.peak_flops) {
    std::cout << std::format("{:.0f}% of a peak of {} GFLOP/s\n",
                             100 * *benchmark.flops_utilization,
                             format_integer(*benchmark.peak_flops / 1e9));
  }
}

}  // namespace

void add_bench_command(CLI::App& app) {
  const auto arguments = std::make_shared<BenchArguments>();
  CLI::App* command =
      app.add_subcommand("bench", "Benchmark a recipe's training steps on random tokens");
  command->add_option("recipe", arguments->positionals,
                      "[RECIPE.yaml] [key.path=value ...]; without a recipe, GPT-2 124M at 2 x "
                      "1024 with no dropout");
  command->add_option("--steps", arguments->step_count, "Number of optimizer steps to time")
      ->capture_default_str()
      ->check(CLI::Range(1, 1 << 20));
  command->add_flag("--json", arguments->json, "Print JSON");
  command->callback([arguments] { run_bench(*arguments); });
}

}  // namespace tandem::cli
