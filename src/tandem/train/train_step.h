#pragma once

#include "tandem/optim/optimizer.h"
#include "tandem/train/config/resolved_config.h"
#include "tandem/train/cuda_graph.h"
#include "tandem/train/gradient_reducer.h"
#include "tandem/train/state.h"
#include "tandem/train/step_batch.h"

namespace tandem::train {

struct StepResult {
  double loss;
  double gradient_norm;  // before clipping
  double lr;
  int64_t token_count;
  bool skipped;
  // The model's auxiliary losses and metrics, such as `z_loss`. Those with a nonzero weight are
  // part of `loss`.
  std::vector<std::pair<std::string, double>> terms;
};

// One optimizer step of a model, independent of where its sequences come from. `run` is the
// complete step. A swarm, whose sequences arrive a few at a time, calls its two halves.
class TrainStep {
 public:
  // Allocates the model's parameters and the optimizer state.
  TrainStep(const ResolvedConfig& config, models::Model& model,
            const optim::ShardingConfig& sharding = {});

  // Advances `state`. `should_stop` is polled between micro-batches; if it returns true, the step
  // is discarded, and the weights and `state` are unchanged.
  std::optional<StepResult> run(const StepBatch& batch, GradientReducer& reducer, double lr,
                                RunState& state, const std::function<bool()>& should_stop = {});

  struct PassOptions {
    MicroBatchConfig micro_batch_config;
    objectives::LossScales scales;
    // Polled between micro-batches.
    std::function<bool()> should_stop;
    // Called when a parameter's gradient has been accumulated over all sequences.
    std::function<void(ops::Parameter&)> on_gradient_ready;
  };
  // Adds the gradient of `sequences` to the gradient buffer. Returns BatchLoss::sums, or nullopt if
  // `options.should_stop` returned true.
  std::optional<at::Tensor> accumulate_gradients(std::span<const data::PackedSequence> sequences,
                                                 const PassOptions& options);

  // Computes the mean losses. The result is `skipped` unless the loss and `gradient_norm` are
  // finite.
  StepResult make_step_result(const objectives::BatchCounts& counts,
                              std::span<const double> loss_sums, double gradient_norm,
                              double lr) const;
  // Scales the gradient buffer by `gradient_scale`, clips it and steps the optimizer, unless
  // `result.skipped`. Either way the buffer ends as zero.
  void apply_gradients(const StepResult& result, double gradient_scale, RunState& state);

  // Dynamic loss scaling, which only fp16 uses.
  bool scales_loss() const { return scales_loss_; }
  double get_loss_scale(const RunState& state) const {
    return scales_loss_ ? state.loss_scale.value : 1;
  }
  // Returns whether the scale was lowered.
  bool update_loss_scale(bool is_gradient_finite, RunState& state) const;

  models::Model& model() { return model_; }
  optim::Optimizer& optimizer() const { return *optimizer_; }
  const CudaGraphRunner& graphs() const { return graphs_; }

 private:
  // Returns BatchLoss::sums, or an undefined tensor if `sequences` have no targets.
  at::Tensor run_micro_batch(std::span<const data::PackedSequence> sequences,
                             const PassOptions& options);

  models::Model& model_;
  std::shared_ptr<const objectives::Objective> objective_;
  std::unique_ptr<optim::Optimizer> optimizer_;
  RandomKey dropout_key_;
  double clip_norm_;
  bool scales_loss_;
  int64_t max_length_, max_graph_batch_size_;
  CudaGraphRunner graphs_;
};

}  // namespace tandem::train
