#include "tandem/swarm/peer/averaging_algorithm.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/tensor.h>

#include <algorithm>

namespace tandem::swarm {

using objectives::Normalizer;
using ops::slice;

AveragingAlgorithm::AveragingAlgorithm(const train::EngineContext& context,
                                       const PeerConfig& config)
    : run_config_(context.config),
      config_(config),
      group_(context.mesh.world),
      step_(context.config, context.model),
      parameters_(context.model.parameters()),
      full_range_{0, config.compressor.size()} {}

// No peer knows the global counts of the round, so a loss term that is a mean over labels is
// weighted by the target count of `step_batch`.
BatchStats AveragingAlgorithm::accumulate_gradients(const train::StepBatch& step_batch,
                                                    double loss_divisor,
                                                    const train::RunState& state) {
  objectives::LossScales scales =
      step_batch.counts.compute_scales(step_batch.counts.item_counts[Normalizer::kTarget]);
  for (double& scale : scales.values) scale *= step_.get_loss_scale(state) / loss_divisor;
  const Tensor local_sums =
      *step_.accumulate_gradients(step_batch.sequences, {state.micro_batch_config, scales});
  const objectives::BatchCounts counts = train::all_reduce_counts(step_batch.counts, group_);
  const Tensor sums = ops::all_reduce(local_sums.cpu(), group_);
  return {.token_count = counts.token_count,
          .target_count = counts.item_counts[Normalizer::kTarget],
          .label_count = counts.item_counts[Normalizer::kLabel],
          .loss_sample_count = counts.item_counts[Normalizer::kSequenceWithTargets],
          .loss_sums = {sums.data_ptr<double>(), sums.data_ptr<double>() + sums.numel()}};
}

void AveragingAlgorithm::measure_throughput(const train::StepBatch& step_batch,
                                            const train::RunState& state) {
  accumulate_gradients(step_batch, 1, state);
  parameters_.gradient().zero_();
}

void AveragingAlgorithm::all_reduce_gradients() {
  if (group_.size() == 1) return;
  for (const Range bucket : ops::make_buckets(parameters_)) {
    const Tensor part = slice(parameters_.gradient(), bucket);
    part.copy_(ops::all_reduce(part, group_));
  }
}

train::StepResult AveragingAlgorithm::make_step_result(BatchStats stats, double norm,
                                                       double lr) const {
  stats.loss_sums.resize(std::max<size_t>(stats.loss_sums.size(), 64));
  objectives::BatchCounts counts{.token_count = stats.token_count};
  counts.item_counts[Normalizer::kTarget] = stats.target_count;
  counts.item_counts[Normalizer::kLabel] = stats.label_count;
  counts.item_counts[Normalizer::kSequenceWithTargets] = stats.loss_sample_count;
  return step_.make_step_result(counts, stats.loss_sums, norm, lr);
}

void AveragingAlgorithm::for_each_slice(
    const Tensor& flat, const Tensor& vector, Range range,
    const std::function<void(const Tensor&, const Tensor&)>& visit) const {
  int64_t offset = 0;
  for (const ops::Parameter& parameter : parameters_) {
    const Range overlap = range.intersect({offset, offset + parameter.size()});
    if (overlap.size() > 0) {
      visit(
          flat.narrow(0, parameter.get_flat_range().begin + overlap.begin - offset, overlap.size()),
          vector.narrow(0, overlap.begin - range.begin, overlap.size()));
    }
    offset += parameter.size();
  }
}

void AveragingAlgorithm::gather(const Tensor& flat, const Tensor& vector, Range range) const {
  for_each_slice(flat, vector, range, [](const Tensor& from, const Tensor& to) { to.copy_(from); });
}

void AveragingAlgorithm::scatter(const Tensor& vector, const Tensor& flat, Range range) const {
  for_each_slice(flat, vector, range, [](const Tensor& to, const Tensor& from) { to.copy_(from); });
}

std::vector<int64_t> AveragingAlgorithm::get_weight_sample_indices() const {
  std::vector<int64_t> indices(256);
  for (size_t i = 0; i < indices.size(); ++i)
    indices[i] = RandomKey().uniform_int(i, full_range_.end);
  std::ranges::sort(indices);
  return indices;
}

}  // namespace tandem::swarm
