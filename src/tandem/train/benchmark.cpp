#include "tandem/train/benchmark.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "tandem/data/objectives/synthetic.h"
#include "tandem/models/builtin.h"
#include "tandem/train/model_bundle.h"
#include "tandem/train/train_step.h"

namespace tandem::train {
namespace {

StepBatch make_random_batch(const ResolvedConfig& config, const models::Model& model,
                            int64_t first_index) {
  std::vector<data::PackedSequence> sequences(config.stages.main.batch_size);
  for (int64_t i = 0; i < std::ssize(sequences); ++i)
    sequences[i] = data::make_random_sequence(config.recipe.data, model.dimensions().vocabulary,
                                              first_index + i);
  return StepBatch::from_sequences(std::move(sequences));
}

}  // namespace

BenchmarkResult run_benchmark(Recipe recipe, int64_t step_count) {
  const runtime::DeviceConfig device_config = configure_device(recipe.train);
  const auto model = open_model_without_tokenizer(recipe);
  const ResolvedConfig config = resolve_config(recipe, *model, device_config);
  const auto [batch_size, sequence_length] = config.stages.main;
  RunState state{.micro_batch_config =
                     plan_memory(recipe, *model, device_config).micro_batch_config};
  TrainStep train_step(config, *model);
  GradientReducer reducer;
  model->parameters().initialize(RandomKey(recipe.train.seed));

  constexpr int64_t kWarmupSteps = 2;
  std::vector<double> seconds;
  int64_t token_count = 0;
  for (int64_t step = -kWarmupSteps; step < step_count; ++step) {
    const auto start = std::chrono::steady_clock::now();
    const StepBatch batch = make_random_batch(config, *model, state.next_sequence);
    token_count = train_step.run(batch, reducer, config.learning_rate, state)->token_count;
    const std::chrono::duration<double> duration = std::chrono::steady_clock::now() - start;
    if (step >= 0) seconds.push_back(duration.count());
  }
  std::ranges::sort(seconds);
  const double median = (seconds[(step_count - 1) / 2] + seconds[step_count / 2]) / 2;
  BenchmarkResult result{.device = device_config.to_string(),
                         .batch_size = batch_size,
                         .sequence_length = sequence_length,
                         .micro_batch_size = state.micro_batch_config.micro_batch_size,
                         .step_seconds = median,
                         .tokens_per_second = token_count / median,
                         .peak_flops = runtime::get_peak_flops(device_config),
                         .peak_bytes = runtime::get_peak_bytes(device_config.device)};
  if (result.peak_flops) {
    result.flops_utilization = result.tokens_per_second *
                               compute_flops_per_token(*model, recipe.data) / *result.peak_flops;
  }
  return result;
}

bool run_overfit_check(runtime::DeviceKind device) {
  constexpr int64_t kVocabSize = 100, kSequenceLength = 32, kSteps = 40;
  const auto model = models::create_model(models::make_tiny_config(kVocabSize));
  const ResolvedConfig config = resolve_config(
      {.data = {.length = kSequenceLength}, .train = {.batch_size = 1}, .optimizer = {.lr = 5e-3}},
      *model, runtime::resolve_device(device, runtime::Precision::kAuto));
  TrainStep train_step(config, *model);
  model->parameters().initialize(RandomKey());
  const StepBatch batch = make_random_batch(config, *model, /*first_index=*/0);
  GradientReducer reducer;
  RunState state;
  double loss = 0;
  while (state.step < kSteps)
    loss = train_step.run(batch, reducer, config.learning_rate, state)->loss;
  return loss < std::log(kVocabSize) / 2;
}

}  // namespace tandem::train
