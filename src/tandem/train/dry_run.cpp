#include "tandem/train/dry_run.h"

#include <format>

#include "tandem/core/integers.h"
#include "tandem/core/strings.h"
#include "tandem/data/objectives/synthetic.h"
#include "tandem/train/memory_plan.h"
#include "tandem/train/model_bundle.h"

namespace tandem::train {
namespace {

// Returns the bytes that one rank sends in a reduce-scatter or all-gather of `bytes` over `group`.
double compute_sent_bytes(double bytes, const distributed::ProcessGroup& group) {
  return bytes * (group.size() - 1) / group.size();
}

// Returns the bytes of activations that tensor parallelism all-reduces for one sequence.
double compute_activation_traffic(const Recipe& recipe, const models::Dimensions& dimensions,
                                  bool recompute, double element_size) {
  const double input_length = data::get_max_decoder_length(recipe.data);
  const double source_length = dimensions.encoder.layers > 0 ? *recipe.data.length : 0;
  // Each attention and MLP sublayer all-reduces its output and the gradient of its input.
  const double all_reduce_count = recompute ? 3 : 2;
  const double reduced_token_count =
      dimensions.stack.layers *
          (all_reduce_count * (source_length > 0 ? 3 : 2) * input_length + source_length) +
      dimensions.encoder.layers * all_reduce_count * 2 * source_length;
  return reduced_token_count * dimensions.width * element_size +
         ((input_length + source_length) * sizeof(float) + input_length * element_size) *
             dimensions.head_width;
}

}  // namespace

DryRunResult estimate_resources(Recipe recipe) {
  const int64_t host_count = std::max<int64_t>(1, std::ssize(recipe.parallel.hosts));
  const int64_t rank_count = recipe.parallel.processes.value_or(host_count);
  const auto mesh = distributed::DeviceMesh::create_fake(rank_count, recipe.parallel.tensor);
  // A tokenizer that the recipe names may set the size of the vocabulary.
  const auto model = recipe.tokenizer.empty()
                         ? open_model_without_tokenizer(recipe)
                         : open_model_bundle(recipe, /*allow_data_downloads=*/false).model;
  ops::Parameters& parameters = model->parameters();
  parameters.shard(mesh.tensor);

  const bool is_gpu = recipe.train.device == runtime::DeviceKind::kCuda;
  const runtime::Precision requested_precision = recipe.train.precision;
  if (is_gpu && requested_precision == runtime::Precision::kInt8)
    runtime::throw_int8_unsupported("a GPU");
  const runtime::DeviceConfig device_config =
      is_gpu ? runtime::DeviceConfig{c10::kCUDA, requested_precision == runtime::Precision::kAuto
                                                     ? runtime::Precision::kBFloat16
                                                     : requested_precision}
             : runtime::resolve_device(recipe.train.device, requested_precision);
  constexpr double kDefaultGpuBytes = 80 * 0x1p30;
  const double device_bytes = is_gpu ? kDefaultGpuBytes
                                     : 1.0 * runtime::get_available_bytes(device_config.device) /
                                           ceil_div(rank_count, host_count);
  const double available =
      recipe.train.memory_gib ? *recipe.train.memory_gib * 0x1p30 : device_bytes;
  const MemoryPlan plan = estimate_memory(recipe, *model, device_config, mesh, available);

  const optim::ShardingConfig sharding = get_sharding_config(recipe, mesh);
  const double local_parameter_count = parameters.local_parameter_count(),
               reduce_element_size = c10::elementSize(get_reduce_dtype(recipe));
  const bool is_flat_sharded = sharding.is_flat_sharded(recipe.optimizer);
  const double gradient_traffic =
      compute_sent_bytes(local_parameter_count * reduce_element_size, mesh.data) *
      (is_flat_sharded ? 1 : 2);
  double weight_traffic =
      sharding.sharded ? compute_sent_bytes(local_parameter_count * sizeof(float), mesh.data) : 0;
  if (!optim::is_flat(recipe.optimizer)) {
    weight_traffic += compute_sent_bytes(3 * local_parameter_count * sizeof(float), mesh.tensor) /
                      (sharding.sharded ? mesh.data.size() : 1);
  }
  for (const ops::Parameter& parameter : parameters) {
    if (!parameter.is_tensor_parallel())
      weight_traffic += compute_sent_bytes(parameter.size() * sizeof(float), mesh.tensor);
  }
  const int64_t local_batch_size = ceil_div(recipe.train.batch_size, mesh.data.size());
  const double activation_traffic_bytes =
      2 * compute_sent_bytes(
              local_batch_size * compute_activation_traffic(
                                     recipe, model->dimensions(), plan.micro_batch_config.recompute,
                                     c10::elementSize(device_config.get_dtype())),
              mesh.tensor);

  std::string report = std::format(
      "model    {}, {} parameters, {} per rank\n"
      "layout   {} data x {} tensor; {} of {} sequences per rank, micro-batch size {}{}\n"
      "memory   {} on each rank, {} {}: weights and gradients {}, optimizer {}, other {}\n"
      "         and {} on its host to stage a checkpoint\n"
      "traffic  {} from each rank per step: gradients {}, weights {}, activations {}\n",
      models::find_family(model->config()).model_type,
      format_integer(parameters.count() + parameters.frozen_count()),
      format_integer(local_parameter_count +
                     ceil_div(parameters.frozen_count(), mesh.tensor.size())),
      mesh.data.size(), mesh.tensor.size(), format_integer(local_batch_size),
      format_integer(recipe.train.batch_size), plan.micro_batch_config.micro_batch_size,
      plan.micro_batch_config.recompute ? " with gradient checkpointing" : "",
      format_bytes(plan.peak_bytes),
      plan.peak_bytes <= available ? "within" : "which does not fit in", format_bytes(available),
      format_bytes(plan.weight_bytes), format_bytes(plan.optimizer_bytes),
      format_bytes(plan.peak_bytes - plan.weight_bytes - plan.optimizer_bytes),
      format_bytes(plan.staging_bytes),
      format_bytes(gradient_traffic + weight_traffic + activation_traffic_bytes),
      format_bytes(gradient_traffic), format_bytes(weight_traffic),
      format_bytes(activation_traffic_bytes));
  return {std::move(report), plan.peak_bytes <= available};
}

}  // namespace tandem::train
