#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <spdlog/spdlog.h>

#include <cmath>

#include "tandem/kernels/cpu/threads.h"
#include "tandem/ops/ops.h"
#include "tandem/swarm/peer/averaging_algorithm.h"
#include "tandem/train/run_schedule.h"

namespace tandem::swarm {
namespace {

using ops::slice;
using train::RunState;

constexpr auto kOuterMomentumKey = "swarm/outer_momentum", kGlobalWeightsKey = "swarm/weights";

// The model contains this peer's local weights, which the inner optimizer updates after each batch.
// A round averages the pseudo-gradient of one fragment: the global weights minus the local ones.
class Diloco final : public AveragingAlgorithm {
 public:
  Diloco(const train::EngineContext& context, const PeerConfig& config)
      : AveragingAlgorithm(context, config),
        global_weights_(at::empty({full_range_.end})),
        momentum_(at::zeros({full_range_.end})),
        encoded_weights_(at::empty({full_range_.end})),
        scratch_(at::empty({full_range_.end})),
        sample_indices_(at::tensor(get_weight_sample_indices())) {}

  int64_t get_max_batch_size(int64_t expected_sample_count) const override {
    return std::max<int64_t>(1,
                             std::llround(1.0 * expected_sample_count / config_.steps_per_round));
  }

  void add_samples(const ComputeTask& task, const train::StepBatch& step_batch,
                   RunState& state) override {
    if (task.resets_work && rounds_.contains(task.round)) discard_local_work();
    if (batch_.round != task.round) run_inner_step(state);
    if (batch_.sample_count == 0)
      batch_ = {task.round, 1.0 * get_max_batch_size(task.expected_sample_count) *
                                run_config_.stages.main.sequence_length};
    rounds_[task.round].expected_sample_count = task.expected_sample_count;
    batch_.stats += accumulate_gradients(step_batch, batch_.loss_divisor, state);
    batch_.sample_count += task.samples.size();
    if (batch_.sample_count >= get_max_batch_size(task.expected_sample_count))
      run_inner_step(state);
  }

  LocalUpdate get_local_update(int64_t round, RunState& state) override {
    if (batch_.round == round) run_inner_step(state);
    const Range range = config_.compressor.get_range(round);
    const BatchStats& stats = rounds_[round].stats;
    const Tensor values = slice(scratch_, range);
    gather(parameters_.master(), slice(encoded_weights_, range), range);
    values.copy_(slice(global_weights_, range)).sub_(slice(encoded_weights_, range));
    return {values.mul_(rounds_[round].has_failed && stats.target_count == 0
                            ? NAN
                            : compute_averaging_weight(stats)),
            stats};
  }

  Tensor get_sum_buffer(int64_t round, RunState& /*state*/) override {
    return slice(scratch_, config_.compressor.get_range(round));
  }

  train::StepResult apply_round(const ApplyTask& task, const Tensor& sum, bool is_usable,
                                RunState& state) override {
    const int64_t round = task.head.round;
    const Range range = config_.compressor.get_range(round);
    const BatchStats& stats = task.commit.stats;
    const double scale = stats.target_count > 0 ? 1 / compute_averaging_weight(stats) : 0;
    const double norm = std::sqrt(ops::sum_squares(sum).item<double>()) * scale;
    const train::StepResult result =
        make_step_result(stats, is_usable ? norm : NAN, compute_learning_rate(round, 1, state));
    if (!result.skipped) run_outer_step(range, sum.data_ptr<float>(), scale);

    // Local progress since the contribution was encoded is kept. Work that the commit does not
    // include is discarded entirely.
    if (rounds_.erase(round) > 0 && !task.is_included) discard_local_work();
    sum.copy_(slice(global_weights_, range));
    const bool keeps_local_progress = task.is_included && !rounds_.empty();
    if (keeps_local_progress) sum.sub_(slice(encoded_weights_, range));
    for_each_slice(parameters_.master(), sum, range,
                   [&](const Tensor& local_weights, const Tensor& change) {
                     keeps_local_progress ? local_weights.add_(change.to(local_weights.device()))
                                          : local_weights.copy_(change);
                   });
    parameters_.refresh_compute();
    return result;
  }

  State get_shared_state() override {
    return {{kGlobalWeightsKey, global_weights_}, {kOuterMomentumKey, momentum_}};
  }

  void load_shared_state(const Reader& read) override {
    if (!read) return gather(parameters_.master(), global_weights_, full_range_);
    for (const auto& [name, tensor] : get_shared_state())
      tensor.copy_(read(name, tensor.sizes(), at::kFloat));
    rounds_.clear();
    discard_local_work();
  }

  bool shares_optimizer() const override { return false; }

  void run_with_global_weights(const std::function<void()>& callback) override {
    gather(parameters_.master(), scratch_, full_range_);
    load_into_model(global_weights_);
    callback();
    load_into_model(scratch_);
  }

  Tensor sample_weights() override { return global_weights_.index_select(0, sample_indices_); }

  State get_state() const override {
    State tensors = step_.optimizer().get_state();
    tensors[kOuterMomentumKey] = momentum_;
    return tensors;
  }

  void restore(const Reader& read) override {
    step_.optimizer().restore(read);
    momentum_.copy_(read(kOuterMomentumKey, momentum_.sizes(), at::kFloat));
  }

 private:
  struct RoundState {
    BatchStats stats;
    int64_t sample_count = 0, expected_sample_count = 1;
    bool has_failed = false;
  };
  // The samples whose gradient is in the gradient buffer.
  struct InnerBatch {
    int64_t round = 0;
    double loss_divisor = 1;
    int64_t sample_count = 0;
    BatchStats stats;
  };

  double compute_averaging_weight(const BatchStats& stats) const {
    return 1.0 * stats.target_count / config_.swarm_config.samples_per_round /
           run_config_.stages.main.sequence_length;
  }

  void load_into_model(const Tensor& weights) {
    scatter(weights, parameters_.master(), full_range_);
    parameters_.refresh_compute();
  }

  void discard_local_work() {
    for (auto& [round_index, round] : rounds_)
      round = {.expected_sample_count = round.expected_sample_count};
    batch_ = {};
    parameters_.gradient().zero_();
    load_into_model(global_weights_);
  }

  // Returns the scheduled learning rate when the fraction `progress` of `round` is complete.
  double compute_learning_rate(int64_t round, double progress, const RunState& state) const {
    const int64_t steps = config_.steps_per_round, batch_size = run_config_.stages.main.batch_size;
    RunState step_state = state;
    step_state.step = std::min((round - 1) * steps + std::min<int64_t>(progress * steps, steps - 1),
                               (state.end_sequence - 1) / batch_size);
    step_state.next_sequence = step_state.step * batch_size;
    return train::compute_learning_rate(run_config_, step_state);
  }

  void run_inner_step(RunState& state) {
    const InnerBatch batch = std::exchange(batch_, {});
    if (batch.sample_count == 0) return;
    all_reduce_gradients();
    RoundState& round = rounds_[batch.round];
    const double scale = batch.loss_divisor / std::max<int64_t>(1, batch.stats.target_count) /
                         step_.get_loss_scale(state);
    const double norm = std::sqrt(ops::sum_squares(parameters_.gradient()).item<double>()) * scale;
    const train::StepResult result = make_step_result(
        batch.stats, norm,
        compute_learning_rate(batch.round, 1.0 * round.sample_count / round.expected_sample_count,
                              state));
    step_.apply_gradients(result, scale, state);
    step_.update_loss_scale(!result.skipped, state);
    round.sample_count += batch.sample_count;
    if (!result.skipped) {
      round.stats += batch.stats;
    } else if (!std::exchange(round.has_failed, true)) {
      spdlog::warn("round {}: dropped a local gradient that is not finite", batch.round);
    }
  }

  // SGD with Nesterov momentum. A plain loop is bit-identical on every machine.
  void run_outer_step(Range range, const float* sum, float scale) {
    const auto& options = config_.swarm_config.options;
    const float lr = options.outer_lr, beta = options.outer_momentum;
    float *weights = global_weights_.data_ptr<float>() + range.begin,
          *momentum = momentum_.data_ptr<float>() + range.begin;
    kernels::cpu::parallel_blocks(range.size(), 1 << 16, [&](Range block) {
      for (int64_t i = block.begin; i < block.end; ++i) {
        const float change = scale * sum[i];
        momentum[i] = beta * momentum[i] + change;
        weights[i] -= lr * (change + beta * momentum[i]);
      }
    });
  }

  // `encoded_weights_` are the local weights at the time of the last contribution.
  Tensor global_weights_, momentum_, encoded_weights_, scratch_;
  Tensor sample_indices_;
  std::map<int64_t, RoundState> rounds_;
  InnerBatch batch_;
};

}  // namespace

std::unique_ptr<AveragingAlgorithm> make_diloco(const train::EngineContext& context,
                                                const PeerConfig& config) {
  return std::make_unique<Diloco>(context, config);
}

}  // namespace tandem::swarm
