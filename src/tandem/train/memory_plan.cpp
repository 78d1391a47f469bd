#include "tandem/train/memory_plan.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "tandem/core/integers.h"
#include "tandem/core/strings.h"
#include "tandem/data/objectives/synthetic.h"
#include "tandem/models/family.h"
#include "tandem/objectives/objective.h"
#include "tandem/ops/dispatch.h"
#include "tandem/runtime/gpu.h"
#include "tandem/runtime/host_memory.h"

namespace tandem::train {
namespace {

using Recompute = TrainOptions::Recompute;

using Stack = models::Dimensions::Stack;

// A dry run may plan for a GPU that is not present. Every GPU has the kernels that the plan
// queries.
template <typename Op>
bool has_kernel(const runtime::DeviceConfig& device_config, Op op) {
  op.type = runtime::to_kernel_type(device_config.get_dtype());
  return (device_config.device.is_cuda() && !runtime::is_cuda_available()) ||
         ops::supports(device_config.device, op);
}

// The token counts of one sequence: a layer stack's input, and the encoder output that it attends
// to.
struct SequenceLengths {
  double input, source = 0;
};

// Returns the bytes that one layer saves per sequence for the backward pass.
double compute_layer_activation_bytes(const Stack& stack, double hidden_size,
                                      SequenceLengths lengths,
                                      const runtime::DeviceConfig& device_config) {
  const double heads = stack.attention.heads, attention_size = stack.attention.width();
  const double attention_count = lengths.source > 0 ? 2 : 1;
  const double fp32_elements = (attention_count + 1) * hidden_size + attention_count * heads;
  const double compute_dtype_elements =
      (attention_count + 1) * hidden_size +
      (2 * attention_count + 2.0 / stack.attention.group) * attention_size +
      (stack.mlp.gated ? 3 : 2) * stack.mlp.intermediate_size;
  // A reversible layer's two sublayers also save the normalized input before the token shift, and
  // the sublayer output before scaling.
  double extra_elements = stack.reversible ? 4 * hidden_size : 0;
  // Grouped-query attention may have a QK-norm, whose GPU kernel saves the unnormalized
  // projections.
  if (stack.attention.group > 1 && runtime::is_gpu(device_config.device)) {
    extra_elements += (1 + 2.0 / stack.attention.group) * attention_size;
  }
  const double bytes = lengths.input * 4 * fp32_elements +
                       (lengths.input * (compute_dtype_elements + extra_elements) +
                        lengths.source * 2 * attention_size) *
                           c10::elementSize(device_config.get_dtype());
  // The ATen reference implementations save float32 intermediates and the attention weights.
  const double attention_weight_bytes =
      12 * heads * lengths.input * (lengths.input + lengths.source);
  const bool has_mlp_kernel = has_kernel(
      device_config, kernels::Activation{.kind = stack.mlp.activation, .gated = stack.mlp.gated});
  const bool has_attention_kernel =
      has_kernel(device_config, kernels::Attention{.head_count = stack.attention.heads,
                                                   .head_size = stack.attention.head_size});
  return (has_mlp_kernel ? 1 : 4) * bytes + (has_attention_kernel ? 0 : attention_weight_bytes);
}

double compute_activation_bytes(const models::Dimensions& dimensions, const data::DataOptions& data,
                                const runtime::DeviceConfig& device_config,
                                MicroBatchConfig micro_batch_config) {
  const double element_size = c10::elementSize(device_config.get_dtype());
  const double input_length = data::get_max_decoder_length(data);
  const double source_length = dimensions.encoder.layers > 0 ? data.length.value() : 0;
  double saved_bytes = dimensions.other_activation_count * element_size, max_layer_bytes = 0;
  for (const auto& [stack, per_sequence] :
       {std::pair(dimensions.stack, SequenceLengths{input_length, source_length}),
        std::pair(dimensions.encoder, SequenceLengths{source_length})}) {
    const double layer =
        compute_layer_activation_bytes(stack, dimensions.width, per_sequence, device_config);
    const double saved_input_count = stack.reversible ? 8 : stack.layers;
    saved_bytes += micro_batch_config.recompute ? saved_input_count * per_sequence.input *
                                                      (4 + element_size) * dimensions.width
                                                : stack.layers * layer;
    max_layer_bytes = std::max(max_layer_bytes, layer);
  }
  // The backward pass of one layer allocates gradients up to the size of that layer's activations.
  const double per_sequence =
      saved_bytes + (micro_batch_config.recompute ? 2 : 1) * max_layer_bytes;
  const double logits = micro_batch_config.micro_batch_size * input_length *
                        (dimensions.head_width > 0 ? dimensions.vocabulary : 0);
  const double head =
      !has_kernel(device_config, kernels::CrossEntropy{.class_count = dimensions.vocabulary})
          ? 28 * logits
          : std::min<double>(logits * element_size,
                             ops::get_logit_chunk_bytes(device_config.device));
  constexpr double kFragmentation = 1.1;
  if (runtime::is_gpu(device_config.device)) {
    // The logits are freed before attention's backward pass needs its workspace.
    const kernels::Attention attention{
        .head_count = dimensions.stack.attention.heads,
        .head_size = dimensions.stack.attention.head_size,
        .sequences = {.query_count = micro_batch_config.micro_batch_size *
                                     static_cast<int64_t>(std::max(input_length, source_length))}};
    const double backward = micro_batch_config.micro_batch_size * (per_sequence - saved_bytes) +
                            attention.get_workspace_limit();
    return kFragmentation * micro_batch_config.micro_batch_size * saved_bytes +
           std::max(head, backward);
  }
  return kFragmentation * (micro_batch_config.micro_batch_size * per_sequence + head);
}

// Returns the dimensions of one rank's shard in a tensor-parallel group of `rank_count`.
models::Dimensions shard_dimensions(models::Dimensions dimensions, int64_t rank_count) {
  dimensions.vocabulary = ceil_div(dimensions.vocabulary, rank_count);
  for (Stack* stack : {&dimensions.stack, &dimensions.encoder}) {
    stack->attention.heads = ceil_div(stack->attention.heads, rank_count);
    stack->mlp.intermediate_size = ceil_div(stack->mlp.intermediate_size, rank_count);
  }
  return dimensions;
}

// A rank writes unsharded tensors, so the largest tensor is a lower bound.
double compute_staging_bytes(const Recipe& recipe, const ops::Parameters& parameters,
                             const distributed::DeviceMesh& mesh) {
  std::vector<int64_t> elements_per_rank(mesh.world.size());
  for (const auto& [parameter, rank] : ops::assign_owner_ranks(parameters, mesh.world.size())) {
    elements_per_rank[rank] += parameter->full_numel();
  }
  const double moments = optim::compute_state_bytes(recipe.optimizer, parameters);
  return std::ranges::max(elements_per_rank) * (sizeof(float) + moments / parameters.count());
}

// Loading a frozen parameter takes two float32 copies of it, and exporting it takes one.
double compute_transfer_bytes(const ops::Parameters& parameters) {
  int64_t largest = 0;
  for (const ops::Parameter& parameter : parameters.frozen()) {
    largest = std::max(largest, parameter.size());
  }
  return 2.0 * sizeof(float) * largest;
}

// The host buffers of a swarm's peer, with the snapshot that it sends to one that joins.
double compute_swarm_bytes(const Recipe& recipe, const ops::Parameters& parameters) {
  if (recipe.swarm.invitation.empty()) return 0;
  using Options = SwarmOptions;
  const Options::Shared& swarm = recipe.swarm.shared;
  const bool has_error_feedback =
      swarm.codec != Options::Codec::kNone && swarm.codec != Options::Codec::kFloat16;
  const double bytes_per_weight = 8 + (has_error_feedback ? 8 : 0) + (swarm.overlap ? 4 : 0) +
                                  (swarm.mode == Options::Mode::kDiloco ? 12 : 0);
  return (bytes_per_weight + sizeof(float)) * parameters.count() +
         optim::compute_state_bytes(recipe.optimizer, parameters);
}

// Returns the multiply-accumulate count of the forward pass of one sequence.
double count_macs(const Stack& stack, double hidden_size, SequenceLengths lengths) {
  const double attention_size = stack.attention.width();
  const double macs_per_token =
      hidden_size * ((2 + 2.0 / stack.attention.group) * attention_size +
                     (stack.mlp.gated ? 3 : 2) * stack.mlp.intermediate_size) +
      (stack.attention.causal ? 1 : 2) * attention_size * lengths.input;
  const double cross_attention_macs =
      lengths.source == 0
          ? 0
          : 2 * attention_size *
                (hidden_size * (lengths.input + lengths.source) + lengths.input * lengths.source);
  return stack.layers * (lengths.input * macs_per_token + cross_attention_macs);
}

}  // namespace

int64_t get_target_micro_batch_tokens(c10::Device device) {
  return runtime::is_gpu(device) ? 65536 : 2048;
}

MemoryPlan estimate_memory(const Recipe& recipe, const models::Model& model,
                           const runtime::DeviceConfig& device_config,
                           const distributed::DeviceMesh& mesh, double available_bytes,
                           std::optional<MicroBatchConfig> previous_config) {
  models::validate_precision(model, device_config);
  const TrainOptions& train = recipe.train;
  const ops::Parameters& parameters = model.parameters();
  const int64_t local_batch_size = ceil_div(train.batch_size, mesh.data.size());
  MemoryPlan plan{
      .weight_bytes = 1.0 * parameters.local_parameter_count() *
                          (sizeof(float) + runtime::get_bytes_per_parameter(device_config)) +
                      1.0 * parameters.frozen_count() *
                          c10::elementSize(device_config.get_dtype()) / mesh.tensor.size(),
      .optimizer_bytes = 1.0 * optim::estimate_rank_bytes(recipe.optimizer, parameters,
                                                          get_sharding_config(recipe, mesh)),
      .staging_bytes = compute_staging_bytes(recipe, parameters, mesh)};
  const double workspace = (device_config.device.is_cuda() ? 1024
                            : mesh.data.size() > 1         ? 192
                                                           : 64) *
                           0x1p20;
  const models::Dimensions dimensions = shard_dimensions(model.dimensions(), mesh.tensor.size());
  const bool is_host = device_config.device.is_cpu();
  const double swarm_bytes = is_host ? compute_swarm_bytes(recipe, parameters) : 0;
  const double transfer_bytes = compute_transfer_bytes(parameters);
  const auto estimate_bytes = [&](MicroBatchConfig micro_batch_config) {
    return plan.weight_bytes + plan.optimizer_bytes + workspace + swarm_bytes +
           std::max(transfer_bytes, compute_activation_bytes(dimensions, recipe.data, device_config,
                                                             micro_batch_config));
  };
  const auto fits = [&](MicroBatchConfig micro_batch_config) {
    return estimate_bytes(micro_batch_config) <= available_bytes;
  };
  const auto apply_overrides = [&](MicroBatchConfig micro_batch_config) {
    return MicroBatchConfig{
        std::min(local_batch_size,
                 train.micro_batch_size.value_or(micro_batch_config.micro_batch_size)),
        train.recompute == Recompute::kAuto ? micro_batch_config.recompute
                                            : train.recompute == Recompute::kOn};
  };

  MicroBatchConfig micro_batch_config =
      apply_overrides(previous_config.value_or(MicroBatchConfig()));
  if (!previous_config || !fits(micro_batch_config)) {
    micro_batch_config = apply_overrides({1, !fits(apply_overrides({1, false}))});
    const int64_t target_tokens =
        get_target_micro_batch_tokens(device_config.device) *
        objectives::make_objective(recipe.data)->get_tokens_per_text_token();
    int64_t max_size =
        std::min(local_batch_size, ceil_div(target_tokens, recipe.data.length.value()));
    while (max_size > 1 && !fits({max_size, micro_batch_config.recompute})) --max_size;
    micro_batch_config = apply_overrides(
        {compute_balanced_chunk_size(local_batch_size, max_size), micro_batch_config.recompute});
    if (previous_config && fits(micro_batch_config)) {
      spdlog::warn("the checkpoint's micro-batch size of {} no longer fits; continuing with {}",
                   previous_config->micro_batch_size, micro_batch_config.micro_batch_size);
    }
  }
  plan.micro_batch_config = micro_batch_config;
  plan.peak_bytes = estimate_bytes(micro_batch_config);
  const double spare_bytes = device_config.device.is_cuda() ? runtime::get_available_host_bytes()
                                                            : available_bytes - plan.peak_bytes;
  plan.can_save_async = plan.staging_bytes <= spare_bytes;
  return plan;
}

MemoryPlan plan_memory(const Recipe& recipe, const models::Model& model,
                       const runtime::DeviceConfig& device_config,
                       std::optional<MicroBatchConfig> previous_config,
                       const distributed::DeviceMesh& mesh) {
  const int64_t local_available_bytes =
      std::min<double>(1.0 * runtime::get_available_bytes(device_config.device) /
                           (device_config.device.is_cuda() ? 1 : mesh.local_size),
                       recipe.train.memory_gib.value_or(0x1p30) * 0x1p30);
  const double available_bytes = -mesh.world.all_reduce_max(-local_available_bytes);
  MemoryPlan plan =
      estimate_memory(recipe, model, device_config, mesh, available_bytes, previous_config);
  // Shards differ by a vocabulary entry or an attention head, so the ranks' plans can differ.
  plan.micro_batch_config = {
      -mesh.world.all_reduce_max(-plan.micro_batch_config.micro_batch_size),
      mesh.world.all_reduce_max(plan.micro_batch_config.recompute ? 1 : 0) > 0};
  plan.can_save_async = mesh.world.all_reduce_max(plan.can_save_async ? 0 : 1) == 0;
  if (plan.peak_bytes <= available_bytes) return plan;

  Recipe minimal_recipe = recipe;
  minimal_recipe.train.micro_batch_size = 1;
  minimal_recipe.train.recompute = Recompute::kOn;
  const double state_bytes = plan.weight_bytes + plan.optimizer_bytes;
  const int64_t micro_batch_size = plan.micro_batch_config.micro_batch_size;
  recipe.throw_config_error(std::format(
      "training needs {}, but {} is available: {} for {} parameters with their gradients and "
      "optimizer state, and {} for {} of {} tokens. {}",
      format_bytes(plan.peak_bytes), format_bytes(available_bytes), format_bytes(state_bytes),
      format_integer(model.parameters().local_parameter_count()),
      format_bytes(plan.peak_bytes - state_bytes),
      micro_batch_size == 1 ? "1 sequence" : std::format("{} sequences", micro_batch_size),
      recipe.data.length.value(),
      estimate_memory(minimal_recipe, model, device_config, mesh, available_bytes).peak_bytes <=
              available_bytes
          ? "Set train.micro_batch and train.recompute to auto"
      : state_bytes < available_bytes
          ? "Lower data.length, or use a device with more memory"
          : "Use a smaller model, more memory, or parallel.tensor across hosts"));
}

int64_t get_max_graph_batch_size(const Recipe& recipe, const models::Model& model,
                                 const runtime::DeviceConfig& device_config) {
  if (!runtime::is_gpu(device_config.device) || !model.supports_cuda_graphs()) return 0;
  if (recipe.train.cuda_graphs) return *recipe.train.cuda_graphs ? recipe.train.batch_size : 0;
  // The host needs about half a millisecond to launch a layer's passes. A fast GPU computes this
  // many FLOPs in four times as long.
  constexpr double kFlopsPerLayer = 1e12;
  const models::Dimensions dimensions = model.dimensions();
  const double sequence_flops = compute_flops_per_token(model, recipe.data) * *recipe.data.length;
  return kFlopsPerLayer * (dimensions.stack.layers + dimensions.encoder.layers) / sequence_flops;
}

double compute_flops_per_token(const models::Model& model, const data::DataOptions& data) {
  const models::Dimensions dimensions = model.dimensions();
  const data::PackedSequence sequence =
      data::make_random_sequence(data, dimensions.vocabulary, /*global_index=*/0);
  const double input_length = sequence.inputs.size(), source_length = sequence.source.size();
  const double logits = objectives::make_objective(data)->count_logits(model, sequence);
  const double forward =
      count_macs(dimensions.stack, dimensions.width, {input_length, source_length}) +
      count_macs(dimensions.encoder, dimensions.width, {source_length}) +
      dimensions.head_width * logits + dimensions.other_mac_count;
  // A frozen matrix needs two of the three GEMMs, since it has no weight gradient.
  const double trainable_count = model.parameters().count(),
               frozen_count = model.parameters().frozen_count();
  return (4 + 2 * trainable_count / (trainable_count + frozen_count)) * forward /
         (input_length + source_length);
}

}  // namespace tandem::train
