// Estimates a run's memory use and FLOPs, and chooses its micro-batch size.
#pragma once

#include <optional>

#include "tandem/models/model.h"
#include "tandem/train/config/recipe.h"

namespace tandem::train {

struct MicroBatchConfig {
  int64_t micro_batch_size = 1;
  bool recompute = false;
};

// All sizes are per rank.
struct MemoryPlan {
  MicroBatchConfig micro_batch_config;
  double peak_bytes;  // the estimated peak on the device, without staging
  // Parts of `peak_bytes`; `weight_bytes` includes the gradients.
  double weight_bytes, optimizer_bytes;
  double staging_bytes;  // on the host, while a checkpoint is written in the background
  bool can_save_async;   // whether `staging_bytes` fits
};

// Resolves `train.micro_batch` and `train.recompute`, or throws UserError if the run cannot fit.
// Call it before the model is allocated. An `auto` option keeps its value in `previous_config`, if
// that still fits. Collective: all ranks must call, and all get the same MicroBatchConfig.
MemoryPlan plan_memory(const Recipe& recipe, const models::Model& model,
                       const runtime::DeviceConfig& device_config,
                       std::optional<MicroBatchConfig> previous_config = std::nullopt,
                       const distributed::DeviceMesh& mesh = {});

// Like `plan_memory`, but plans for `available_bytes` and returns the plan even if it does not fit.
MemoryPlan estimate_memory(const Recipe& recipe, const models::Model& model,
                           const runtime::DeviceConfig& device_config,
                           const distributed::DeviceMesh& mesh, double available_bytes,
                           std::optional<MicroBatchConfig> previous_config = std::nullopt);

// Returns the number of tokens per micro-batch that saturates `device`.
int64_t get_target_micro_batch_tokens(c10::Device device);

// Returns the largest micro-batch size that runs as a CUDA graph, from `train.cuda_graphs`; 0 for
// none.
int64_t get_max_graph_batch_size(const Recipe& recipe, const models::Model& model,
                                 const runtime::DeviceConfig& device_config);

// Counts the forward and backward passes over full-length sequences, excluding the masked half of
// causal attention.
double compute_flops_per_token(const models::Model& model, const data::DataOptions& data);

}  // namespace tandem::train
