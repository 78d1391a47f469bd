#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>

#include <cmath>

#include "tandem/ops/ops.h"
#include "tandem/swarm/peer/averaging_algorithm.h"
#include "tandem/train/run_schedule.h"

namespace tandem::swarm {
namespace {

using train::RunState;

// A round is one optimizer step. Its gradient accumulates in the gradient buffer, and moves to the
// round's slot when it is encoded or the buffer is needed for another round.
class GradientAveraging final : public AveragingAlgorithm {
 public:
  GradientAveraging(const train::EngineContext& context, const PeerConfig& config)
      : AveragingAlgorithm(context, config),
        loss_divisor_(1.0 * run_config_.stages.main.batch_size *
                      run_config_.stages.main.sequence_length) {
    for (int64_t i = 0; i < config.swarm_config.get_pipeline_depth(); ++i)
      slots_.push_back({at::empty({full_range_.end})});
    std::vector<int64_t> indices = get_weight_sample_indices();
    int64_t offset = 0;
    auto index = indices.begin();
    for (const ops::Parameter& parameter : parameters_) {
      for (; index != indices.end() && *index < offset + parameter.size(); ++index) {
        *index += parameter.get_flat_range().begin - offset;
      }
      offset += parameter.size();
    }
    sample_indices_ = at::tensor(indices).to(context.config.device_config.device);
  }

  void add_samples(const ComputeTask& task, const train::StepBatch& step_batch,
                   RunState& state) override {
    if (task.resets_work) discard_round(task.round);
    if (accumulating_round_ != task.round) flush_gradients(state);
    accumulating_round_ = task.round;
    get_slot(task.round).stats += accumulate_gradients(step_batch, loss_divisor_, state);
  }

  LocalUpdate get_local_update(int64_t round, RunState& state) override {
    flush_gradients(state);
    const Slot& round_slot = get_slot(round);
    if (step_.scales_loss()) {
      step_.update_loss_scale(std::isfinite(ops::sum_squares(round_slot.values).item<double>()),
                              state);
    }
    return {round_slot.values, round_slot.stats};
  }

  Tensor get_sum_buffer(int64_t round, RunState& state) override {
    discard_round(round);
    flush_gradients(state);
    return get_slot(round).values;
  }

  train::StepResult apply_round(const ApplyTask& task, const Tensor& sum, bool is_usable,
                                RunState& state) override {
    const BatchStats& stats = task.commit.stats;
    const double scale = loss_divisor_ / std::max<int64_t>(1, stats.target_count);
    scatter(sum, parameters_.gradient(), full_range_);
    const double norm = std::sqrt(ops::sum_squares(parameters_.gradient()).item<double>()) * scale;
    train::StepResult result = make_step_result(stats, is_usable ? norm : NAN,
                                                train::compute_learning_rate(run_config_, state));
    step_.apply_gradients(result, scale, state);
    return result;
  }

  State get_shared_state() override {
    State tensors = get_state();
    for (const ops::Parameter& parameter : parameters_)
      tensors[parameter.name()] = parameter.master();
    return tensors;
  }

  void load_shared_state(const Reader& read) override {
    if (!read) return;
    restore(read);
    for (const ops::Parameter& parameter : parameters_) {
      parameter.master().copy_(read(parameter.name(), parameter.master().sizes(), at::kFloat));
    }
    parameters_.refresh_compute();
    discard_round(accumulating_round_);
  }

  bool shares_optimizer() const override { return true; }
  Tensor sample_weights() override {
    return parameters_.master().index_select(0, sample_indices_).cpu();
  }
  State get_state() const override { return step_.optimizer().get_state(); }
  void restore(const Reader& read) override { step_.optimizer().restore(read); }

 private:
  struct Slot {
    Tensor values;
    bool is_filled = false;
    BatchStats stats;
  };

  Slot& get_slot(int64_t round) { return slots_[round % slots_.size()]; }

  void discard_round(int64_t round) {
    get_slot(round) = {get_slot(round).values};
    if (accumulating_round_ != round) return;
    parameters_.gradient().zero_();
    accumulating_round_ = 0;
  }

  void flush_gradients(const RunState& state) {
    if (accumulating_round_ == 0) return;
    all_reduce_gradients();
    Slot& round_slot = get_slot(std::exchange(accumulating_round_, 0));
    if (step_.scales_loss()) parameters_.gradient().div_(step_.get_loss_scale(state));
    for_each_slice(parameters_.gradient(), round_slot.values, full_range_,
                   [&](const Tensor& gradient, const Tensor& sum) {
                     round_slot.is_filled ? sum.add_(gradient.cpu()) : sum.copy_(gradient);
                   });
    parameters_.gradient().zero_();  // including its padding, which may be NaN
    round_slot.is_filled = true;
  }

  // The summed loss is divided by this, so that gradients have their normal magnitude in float16.
  double loss_divisor_;
  std::vector<Slot> slots_;
  int64_t accumulating_round_ = 0;  // the round in the gradient buffer, or 0
  Tensor sample_indices_;
};

}  // namespace

std::unique_ptr<AveragingAlgorithm> make_gradient_averaging(const train::EngineContext& context,
                                                            const PeerConfig& config) {
  return std::make_unique<GradientAveraging>(context, config);
}

}  // namespace tandem::swarm
