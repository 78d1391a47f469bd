#pragma once

#include <optional>
#include <string>

#include "tandem/train/config/recipe.h"

namespace tandem::train {

struct BenchmarkResult {
  std::string device;
  int64_t batch_size, sequence_length, micro_batch_size;
  double step_seconds;  // the median
  double tokens_per_second;
  std::optional<double> peak_flops, flops_utilization;
  int64_t peak_bytes;
};

// Times `step_count` optimizer steps of `recipe` on random weights and full-length sequences of
// random tokens, after two untimed warmup steps. It needs no data and writes no files.
BenchmarkResult run_benchmark(Recipe recipe, int64_t step_count);

// Returns whether a tiny model overfits one batch on `device`: a smoke test of the entire stack
// that takes under a second.
bool run_overfit_check(runtime::DeviceKind device);

}  // namespace tandem::train
