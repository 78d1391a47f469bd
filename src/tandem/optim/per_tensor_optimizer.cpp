#include <ATen/ops/scalar_tensor.h>

#include <algorithm>
#include <cmath>

#include "tandem/optim/factories.h"
#include "tandem/optim/parameter_state.h"

namespace tandem::optim {
namespace {

using at::Tensor;
using enum OptimizerOptions::Name;

Tensor make_scalar(double value) { return at::scalar_tensor(value, at::kDouble); }

// The update rules, with the hyperparameters of one optimizer step.
struct UpdateRules {
  const OptimizerOptions& options;
  int64_t step_number;
  double lr, gradient_scale;

  double compute_bias_correction(double beta) const { return 1 - std::pow(beta, step_number); }

  void apply_adamw(const ParameterState& parameter_state) const {
    // With Muon, AdamW has a separate peak learning rate and follows the same schedule.
    const double rate = options.adamw_lr && lr > 0 ? lr * *options.adamw_lr / *options.lr : lr;
    ops::compute_adam_update(parameter_state.weights, parameter_state.first, parameter_state.second,
                             {gradient_scale, options.beta1, options.beta2, options.get_epsilon(),
                              compute_bias_correction(options.beta2), /*weight_decay=*/0});
    ops::apply_update(parameter_state.weights, make_scalar(1 - rate * parameter_state.weight_decay),
                      make_scalar(rate / compute_bias_correction(options.beta1)));
  }

  void apply_lamb(const ParameterState& parameter_state) const {
    const auto [update_norm, weight_norm] = ops::compute_adam_update(
        parameter_state.weights, parameter_state.first, parameter_state.second,
        {gradient_scale, options.beta1, options.beta2, options.get_epsilon(),
         /*bias_correction2=*/1, parameter_state.weight_decay});
    const Tensor trust_ratio = weight_norm.clamp_max(options.clamp)
                                   .div_(update_norm)
                                   .masked_fill_(weight_norm.minimum(update_norm).eq(0), 1);
    const double debias =
        std::sqrt(compute_bias_correction(options.beta2)) / compute_bias_correction(options.beta1);
    ops::apply_update(parameter_state.weights, make_scalar(1),
                      trust_ratio.mul_(options.debias ? lr * debias : lr));
  }

  void apply_adafactor(const ParameterState& parameter_state) const {
    constexpr double kDecayPower = -0.8, kMinScale = 1e-3;
    const auto [update_norm, weight_norm] = ops::compute_factored_update(
        parameter_state.weights, parameter_state.row_moment, parameter_state.column_moment,
        {gradient_scale, 1 - std::pow(step_number, kDecayPower), options.get_epsilon()});
    const double sqrt_numel = std::sqrt(parameter_state.weights.master.numel());
    const Tensor rate = options.scale_parameter
                            ? weight_norm.div(sqrt_numel).clamp_min_(kMinScale).mul_(lr)
                            : make_scalar(lr);
    ops::apply_update(parameter_state.weights, rate.mul(-parameter_state.weight_decay).add_(1),
                      rate.div(update_norm.div(sqrt_numel).clamp_min_(1)));
  }

  void apply_muon(const ParameterState& parameter_state) const {
    const ops::Norms norms = ops::compute_momentum_update(
        parameter_state.weights, parameter_state.first, {gradient_scale, options.momentum});
    ops::orthogonalize(parameter_state.weights, norms.update);
    const double out_features = parameter_state.weights.master.size(0),
                 in_features = parameter_state.weights.master.size(1);
    const double scale = options.lr_scaling == OptimizerOptions::LrScaling::kOriginal
                             ? std::sqrt(std::max(1.0, out_features / in_features))
                             : 0.2 * std::sqrt(std::max(out_features, in_features));
    ops::apply_update(parameter_state.weights, make_scalar(1 - lr * parameter_state.weight_decay),
                      make_scalar(lr * scale));
  }
};

// Unless the state is sharded, each parameter has one owner in every tensor-parallel group.
int count_owner_ranks(const ShardingConfig& sharding) {
  return sharding.sharded ? sharding.mesh.world.size() : sharding.mesh.tensor.size();
}

// A tensor-parallel parameter's weights and gradient are gathered to its owner, which scatters the
// new weights. Any other parameter is updated redundantly by all ranks of the owner's
// tensor-parallel group.
class PerTensorOptimizer final : public Optimizer {
 public:
  PerTensorOptimizer(const OptimizerOptions& options, const ops::Parameters& parameters,
                     const ShardingConfig& sharding)
      : Optimizer(options, parameters, sharding),
        owners_(ops::assign_owner_ranks(parameters, count_owner_ranks(sharding))) {
    for (const ops::Parameter& parameter : parameters) {
      if (!is_owned_by_local_group(parameter)) continue;
      const bool is_local_owner = get_owner_tensor_rank(parameter) == mesh().tensor.rank();
      ops::Weights& full_weights = full_weights_[&parameter];
      if (!parameter.is_tensor_parallel()) {
        full_weights = {parameter.master(), parameter.compute(), parameter.gradient()};
      } else if (is_local_owner) {
        const auto make_full_zeros = [&](const Tensor& like) {
          return like.new_zeros(parameter.spec().shape);
        };
        full_weights = {make_full_zeros(parameter.master()), make_full_zeros(parameter.compute()),
                        make_full_zeros(parameter.gradient())};
      } else {
        continue;
      }
      State moments;
      std::ranges::move(make_parameter_states(options, parameter, full_weights, moments),
                        std::back_inserter(parameter_states_));
      local_state_.insert(moments.begin(), moments.end());
      if (owners_.at(&parameter) == mesh().world.rank()) owned_state_.merge(moments);
    }
  }

  State get_state() const override { return owned_state_; }

  void restore(const Reader& read) override {
    for (const auto& [name, moment] : local_state_)
      moment.copy_(read(name, moment.sizes(), moment.scalar_type()));
  }

 private:
  const ops::DeviceMesh& mesh() const { return sharding_.mesh; }
  // The rank of a parameter's owner in the tensor-parallel group and in the data-parallel group.
  int get_owner_tensor_rank(const ops::Parameter& parameter) const {
    return owners_.at(&parameter) % mesh().tensor.size();
  }
  int get_owner_data_rank(const ops::Parameter& parameter) const {
    return owners_.at(&parameter) / mesh().tensor.size();
  }
  bool is_owned_by_local_group(const ops::Parameter& parameter) const {
    return !sharding_.sharded || get_owner_data_rank(parameter) == mesh().data.rank();
  }

  void apply(int64_t step_number, double lr, double gradient_scale) override {
    ops::P2pBatch gather_batch(mesh().tensor), scatter_batch(mesh().tensor),
        broadcast_batch(mesh().data);
    for (const ops::Parameter& parameter : parameters_) {
      if (!parameter.is_tensor_parallel() || !is_owned_by_local_group(parameter)) continue;
      const ops::Weights& full_weights = full_weights_.at(&parameter);
      ops::gather(parameter, parameter.master(), get_owner_tensor_rank(parameter),
                  full_weights.master, gather_batch);
      ops::gather(parameter, parameter.gradient(), get_owner_tensor_rank(parameter),
                  full_weights.gradient, gather_batch);
    }
    gather_batch.wait();

    // Each tensor is finished before the next, while it is still in the cache.
    const UpdateRules rules{options_, step_number, lr, gradient_scale};
    for (const ParameterState& parameter_state : parameter_states_) {
      if (parameter_state.rule == kAdamW) rules.apply_adamw(parameter_state);
      if (parameter_state.rule == kLamb) rules.apply_lamb(parameter_state);
      if (parameter_state.rule == kAdafactor) rules.apply_adafactor(parameter_state);
      if (parameter_state.rule == kMuon) rules.apply_muon(parameter_state);
    }
    if (count_owner_ranks(sharding_) == 1) return;

    for (const ops::Parameter& parameter : parameters_) {
      if (parameter.is_tensor_parallel() && is_owned_by_local_group(parameter)) {
        ops::scatter(parameter, full_weights_.at(&parameter).master,
                     get_owner_tensor_rank(parameter), parameter.master(), scatter_batch);
      }
      if (sharding_.sharded)
        broadcast_batch.broadcast(get_owner_data_rank(parameter), parameter.master());
    }
    scatter_batch.wait();
    broadcast_batch.wait();
    parameters_.gradient().zero_();
    parameters_.compute().copy_(parameters_.master());
  }

  ops::OwnerMap owners_;
  std::map<const ops::Parameter*, ops::Weights> full_weights_;
  std::vector<ParameterState> parameter_states_;
  State local_state_, owned_state_;
};

}  // namespace

std::unique_ptr<Optimizer> create_per_tensor_optimizer(const OptimizerOptions& options,
                                                       const ops::Parameters& parameters,
                                                       const ShardingConfig& sharding) {
  return std::make_unique<PerTensorOptimizer>(options, parameters, sharding);
}

int64_t estimate_per_tensor_bytes(const OptimizerOptions& options,
                                  const ops::Parameters& parameters,
                                  const ShardingConfig& sharding) {
  std::vector<int64_t> bytes(count_owner_ranks(sharding));
  for (const auto& [parameter, owner_rank] :
       ops::assign_owner_ranks(parameters, count_owner_ranks(sharding))) {
    const int64_t gathered =
        parameter->is_tensor_parallel() ? 3 * sizeof(float) * parameter->full_numel() : 0;
    bytes[owner_rank] += compute_moment_bytes(options, *parameter) + gathered;
  }
  return std::ranges::max(bytes);
}

}  // namespace tandem::optim
