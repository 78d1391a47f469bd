// What a round averages and how it is applied: gradient averaging, or DiLoCo's outer step.
#pragma once

#include "tandem/swarm/peer/peer_config.h"
#include "tandem/train/engine.h"

namespace tandem::swarm {

using at::Tensor;

// All ranks of a peer make the same calls, and each has every tensor unsharded.
class AveragingAlgorithm : public optim::Stateful {
 public:
  // Returns the maximum batch size for a peer that computes `expected_sample_count` samples of a
  // round.
  virtual int64_t get_max_batch_size(int64_t /*expected_sample_count*/) const {
    return config_.swarm_config.samples_per_round;
  }
  // Trains on `step_batch`, which is this rank's shard of `task.samples`.
  virtual void add_samples(const ComputeTask& task, const train::StepBatch& step_batch,
                           train::RunState& state) = 0;

  void measure_throughput(const train::StepBatch& step_batch, const train::RunState& state);

  struct LocalUpdate {
    Tensor values;  // on the host; covers the round's range
    BatchStats stats;
  };
  // Returns the update from the work on `round` so far.
  virtual LocalUpdate get_local_update(int64_t round, train::RunState& state) = 0;
  // Returns the output buffer for the sum of `round`. It may alias the local update.
  virtual Tensor get_sum_buffer(int64_t round, train::RunState& state) = 0;
  // `state` is the state before the round. The result is `skipped` unless `is_usable`.
  virtual train::StepResult apply_round(const ApplyTask& task, const Tensor& sum, bool is_usable,
                                        train::RunState& state) = 0;

  // Returns the tensors that are identical on all peers, by name.
  virtual State get_shared_state() = 0;
  // Loads those tensors, and discards all local work. If `read` is null, it starts from the model's
  // current weights.
  virtual void load_shared_state(const Reader& read) = 0;
  // Whether `RunState::optimizer_step_count` is also identical on all peers.
  virtual bool shares_optimizer() const = 0;
  virtual void run_with_global_weights(const std::function<void()>& callback) { callback(); }
  // Returns a few hundred of the global weights, for drift detection.
  virtual Tensor sample_weights() = 0;

 protected:
  AveragingAlgorithm(const train::EngineContext& context, const PeerConfig& config);

  // Adds to the gradient buffer the gradient of the summed loss of `step_batch`, divided by
  // `loss_divisor` and multiplied by the loss scale.
  BatchStats accumulate_gradients(const train::StepBatch& step_batch, double loss_divisor,
                                  const train::RunState& state);
  // Sums the gradient buffer over this peer's ranks.
  void all_reduce_gradients();
  train::StepResult make_step_result(BatchStats stats, double norm, double lr) const;

  // Calls visit(slice of `flat`, matching slice of `vector`) for each parameter in `range`. `flat`
  // has the layout of the model's flat buffers, and `vector` contains `range` of the concatenated
  // parameters.
  void for_each_slice(const Tensor& flat, const Tensor& vector, Range range,
                      const std::function<void(const Tensor&, const Tensor&)>& visit) const;
  void gather(const Tensor& flat, const Tensor& vector, Range range) const;
  void scatter(const Tensor& vector, const Tensor& flat, Range range) const;

  // Returns indices into the concatenated parameters.
  std::vector<int64_t> get_weight_sample_indices() const;

  const train::ResolvedConfig& run_config_;
  const PeerConfig& config_;
  distributed::ProcessGroup group_;
  train::TrainStep step_;
  ops::Parameters& parameters_;
  const Range full_range_;
};

std::unique_ptr<AveragingAlgorithm> make_gradient_averaging(const train::EngineContext& context,
                                                            const PeerConfig& config);
std::unique_ptr<AveragingAlgorithm> make_diloco(const train::EngineContext& context,
                                                const PeerConfig& config);

}  // namespace tandem::swarm
