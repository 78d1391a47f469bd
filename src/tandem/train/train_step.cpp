#include "tandem/train/train_step.h"

#include <ATen/ops/cat.h>

#include <cmath>

#include "tandem/core/phases.h"
#include "tandem/ops/autograd.h"

namespace tandem::train {

using objectives::Normalizer;

TrainStep::TrainStep(const ResolvedConfig& config, models::Model& model,
                     const optim::ShardingConfig& sharding)
    : model_(model),
      objective_(config.objective),
      dropout_key_(RandomKey(config.recipe.train.seed) / "dropout"),
      clip_norm_(config.recipe.optimizer.clip_norm),
      scales_loss_(config.device_config.precision == runtime::Precision::kFloat16),
      max_length_(config.stages.main.sequence_length),
      max_graph_batch_size_(config.max_graph_batch_size) {
  model.parameters().allocate(config.device_config, /*gradients=*/true);
  optimizer_ = optim::create_optimizer(config.recipe.optimizer, model.parameters(), sharding);
}

std::optional<StepResult> TrainStep::run(const StepBatch& batch, GradientReducer& reducer,
                                         double lr, RunState& state,
                                         const std::function<bool()>& should_stop) {
  const at::Tensor& gradient = model_.parameters().gradient();
  const double scale = get_loss_scale(state);
  const auto loss_sums =
      accumulate_gradients(batch.sequences, {.micro_batch_config = state.micro_batch_config,
                                             .scales = batch.counts.compute_scales(scale),
                                             .should_stop = should_stop,
                                             .on_gradient_ready = reducer.begin_step()});
  if (!loss_sums) {
    gradient.zero_();
    return std::nullopt;
  }
  reducer.finish_reduction(*loss_sums);
  enter_phase(Phase::kOptimizer);
  // The only host-device synchronization in a step.
  const at::Tensor host_sums =
      at::cat({reducer.compute_squared_norm(gradient).view(1), *loss_sums}).cpu();
  const std::span sums(host_sums.data_ptr<double>(), host_sums.numel());
  StepResult result =
      make_step_result(batch.counts, sums.subspan(1), std::sqrt(sums[0]) / scale, lr);
  apply_gradients(result, 1 / scale, state);
  reducer.synchronize_weights();

  // A loss that is not finite is not caused by the loss scale.
  const bool was_scale_too_high =
      std::isfinite(result.loss) && update_loss_scale(!result.skipped, state);
  if (!was_scale_too_high)
    state.consecutive_skip_count = result.skipped ? state.consecutive_skip_count + 1 : 0;
  state.step += 1;
  state.next_sequence += batch.counts.sequence_count;
  state.token_count += batch.counts.token_count;
  return result;
}

bool TrainStep::update_loss_scale(bool is_gradient_finite, RunState& state) const {
  if (!scales_loss_) return false;
  if (!is_gradient_finite) return state.loss_scale.record_overflow();
  state.loss_scale.record_finite_step();
  return false;
}

at::Tensor TrainStep::run_micro_batch(std::span<const data::PackedSequence> sequences,
                                      const PassOptions& options) {
  const ops::Parameters& parameters = model_.parameters();
  const c10::Device device = model_.device();
  // A CUDA graph cannot contain communication with other ranks.
  const bool uses_graph = std::ssize(sequences) <= max_graph_batch_size_ &&
                          !parameters.on_gradient_ready && parameters.group().size() == 1;
  models::Batch batch =
      uses_graph ? models::make_static_batch(sequences, device, dropout_key_, max_length_)
                 : models::make_batch(sequences, device, dropout_key_);
  if (batch.targets.size() == 0) return {};

  const auto run_forward_backward = [&](const models::Batch& input) {
    const models::Context context{.layout = input.rows,
                                  .recompute = options.micro_batch_config.recompute};
    enter_phase(Phase::kForward);
    const objectives::BatchLoss loss = objective_->compute_loss(
        model_, input, context, uses_graph ? objectives::kUnitScales : options.scales);
    enter_phase(Phase::kBackward);
    ops::backward({loss.scaled_loss});
    return loss.sums;
  };
  if (!uses_graph) return run_forward_backward(batch);

  const std::array scales{static_cast<float>(options.scales[Normalizer::kTarget]),
                          static_cast<float>(options.scales[Normalizer::kLabel])};
  const at::Tensor weights = ops::upload(scales, device);
  batch.targets.weight = weights[0];
  if (batch.labels) batch.labels->values.weight = weights[1];
  return graphs_.run(batch, options.micro_batch_config.recompute ? 1 : 0, run_forward_backward);
}

std::optional<at::Tensor> TrainStep::accumulate_gradients(
    std::span<const data::PackedSequence> sequences, const PassOptions& options) {
  ops::Parameters& parameters = model_.parameters();
  at::Tensor sums = parameters.master().new_zeros(
      {1 + std::ssize(objective_->get_loss_terms(model_))}, at::kDouble);
  while (!sequences.empty()) {
    if (options.should_stop && options.should_stop()) return std::nullopt;
    enter_phase(Phase::kData);
    const auto micro_batch = sequences.first(
        std::min<size_t>(sequences.size(), options.micro_batch_config.micro_batch_size));
    sequences = sequences.subspan(micro_batch.size());
    parameters.on_gradient_ready = sequences.empty() ? options.on_gradient_ready : nullptr;
    if (const at::Tensor micro_batch_sums = run_micro_batch(micro_batch, options);
        micro_batch_sums.defined())
      sums.add_(micro_batch_sums);
  }
  enter_phase(Phase::kExchange);
  return sums;
}

StepResult TrainStep::make_step_result(const objectives::BatchCounts& counts,
                                       std::span<const double> loss_sums, double gradient_norm,
                                       double lr) const {
  StepResult result{objective_->get_target_weight(model_) * loss_sums[0] /
                        counts.get_denominator(Normalizer::kTarget),
                    gradient_norm, lr, counts.token_count};
  for (const objectives::LossTerm& term : objective_->get_loss_terms(model_)) {
    const double value =
        loss_sums[1 + result.terms.size()] / counts.get_denominator(term.normalizer);
    result.terms.emplace_back(term.name, value);
    if (term.weight != 0) result.loss += term.weight * value;
  }
  result.skipped = !std::isfinite(result.loss) || !std::isfinite(gradient_norm);
  return result;
}

void TrainStep::apply_gradients(const StepResult& result, double gradient_scale, RunState& state) {
  enter_phase(Phase::kOptimizer);
  if (result.skipped) {
    model_.parameters().gradient().zero_();
    return;
  }
  // As torch.nn.utils.clip_grad_norm_ computes it.
  const double clip_scale =
      clip_norm_ > 0 ? std::min(1.0, clip_norm_ / (result.gradient_norm + 1e-6)) : 1;
  optimizer_->step(++state.optimizer_step_count, result.lr, clip_scale * gradient_scale);
}

}  // namespace tandem::train
