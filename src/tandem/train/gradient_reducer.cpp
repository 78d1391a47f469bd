#include "tandem/train/gradient_reducer.h"

#include <deque>

#include "tandem/ops/ops.h"
#include "tandem/ops/parallel/partitioning.h"

namespace tandem::train {
namespace {

using at::Tensor;
using ops::slice;

// Bounds the memory of the receive buffers.
constexpr size_t kMaxPendingReductions = 4;

// Data parallelism: each of the N tensor-parallel groups trains on every Nth sequence of a batch. A
// gradient bucket's reduce-scatter starts as soon as the backward pass has completed it. Each rank
// sums one shard, which is then all-gathered unless only that rank's optimizer reads it.
class BucketedGradientReducer final : public GradientReducer {
 public:
  BucketedGradientReducer(const Recipe& recipe, const distributed::DeviceMesh& mesh,
                          const ops::Parameters& parameters)
      : mesh_(mesh),
        parameters_(parameters),
        reduce_dtype_(get_reduce_dtype(recipe)),
        all_gathers_gradients_(
            !get_sharding_config(recipe, mesh).is_flat_sharded(recipe.optimizer)) {}

  std::function<void(ops::Parameter&)> begin_step() override;
  void finish_reduction(const at::Tensor& loss_sums) override;
  at::Tensor compute_squared_norm(const at::Tensor& gradient) override;
  void synchronize_weights() override;

 private:
  struct Reduction {
    Range bucket;
    at::Tensor shards;  // [other ranks, local shard size]
    ops::P2pBatch p2p_batch;
  };

  void on_gradient_ready(const ops::Parameter& parameter);
  void start_bucket_reduction();
  void reduce_oldest_bucket();

  distributed::DeviceMesh mesh_;
  const ops::Parameters& parameters_;
  c10::ScalarType reduce_dtype_;
  bool all_gathers_gradients_;

  std::vector<Range> buckets_;
  // For each bucket, the number of its parameters whose gradients are not ready yet.
  std::vector<int64_t> pending_parameter_counts_;
  size_t started_bucket_count_ = 0;
  std::deque<Reduction> pending_reductions_;
  std::deque<ops::P2pBatch> pending_all_gathers_;
};

std::function<void(ops::Parameter&)> BucketedGradientReducer::begin_step() {
  buckets_ = ops::make_buckets(parameters_);
  pending_parameter_counts_.assign(buckets_.size(), 0);
  for (size_t i = 0; i < buckets_.size(); ++i) {
    for (const ops::Parameter& parameter : parameters_) {
      pending_parameter_counts_[i] +=
          buckets_[i].intersect(parameter.get_flat_range()).size() > 0 ? 1 : 0;
    }
  }
  started_bucket_count_ = 0;

  if (mesh_.data.size() == 1) return {};
  return std::bind_front(&BucketedGradientReducer::on_gradient_ready, this);
}

void BucketedGradientReducer::on_gradient_ready(const ops::Parameter& parameter) {
  for (size_t i = 0; i < buckets_.size(); ++i) {
    pending_parameter_counts_[i] -=
        buckets_[i].intersect(parameter.get_flat_range()).size() > 0 ? 1 : 0;
  }
  // Buckets start in the same order on all ranks, whichever gradients were ready first.
  while (started_bucket_count_ < buckets_.size() &&
         pending_parameter_counts_[started_bucket_count_] == 0)
    start_bucket_reduction();
  while (!pending_reductions_.empty() && pending_reductions_.front().p2p_batch.is_done())
    reduce_oldest_bucket();
}

void BucketedGradientReducer::start_bucket_reduction() {
  if (pending_reductions_.size() == kMaxPendingReductions) reduce_oldest_bucket();
  const distributed::ProcessGroup& group = mesh_.data;
  const Tensor& gradient = parameters_.gradient();
  const Range bucket = buckets_[started_bucket_count_++];
  const int64_t local_shard_size = ops::get_bucket_shard(bucket, group.rank(), group).size();
  auto& [unused, shards, p2p_batch] = pending_reductions_.emplace_back(
      Reduction{bucket, gradient.new_empty({group.size() - 1, local_shard_size}, reduce_dtype_),
                ops::P2pBatch(group)});
  for (int peer = 0, slot = 0; peer < group.size(); ++peer) {
    if (peer == group.rank()) continue;
    p2p_batch.send(peer,
                   slice(gradient, ops::get_bucket_shard(bucket, peer, group)).to(reduce_dtype_));
    p2p_batch.receive(peer, shards[slot++]);
  }
  p2p_batch.start();
}

void BucketedGradientReducer::reduce_oldest_bucket() {
  const distributed::ProcessGroup& group = mesh_.data;
  auto [bucket, shards, p2p_batch] = std::move(pending_reductions_.front());
  pending_reductions_.pop_front();
  p2p_batch.wait();
  const auto get_shard = [&, bucket = bucket](int rank) {
    return slice(parameters_.gradient(), ops::get_bucket_shard(bucket, rank, group));
  };
  const Tensor sum = get_shard(group.rank());
  for (int64_t slot = 0; slot < shards.size(0); ++slot) sum.add_(shards[slot]);

  // Ranks reach this point at different times, so the all-gather uses a separate tag from the
  // reduce-scatters of later buckets.
  ops::P2pBatch& all_gather = pending_all_gathers_.emplace_back(group.with_secondary_tag());
  const Tensor rounded = all_gathers_gradients_ ? sum.to(reduce_dtype_) : sum;
  sum.copy_(rounded);
  for (int peer = 0; peer < group.size(); ++peer) {
    if (peer == group.rank()) continue;
    if (all_gathers_gradients_) {
      all_gather.send(peer, rounded);
      all_gather.receive(peer, get_shard(peer), reduce_dtype_);
    } else {
      get_shard(peer).zero_();
    }
  }
  all_gather.start();
}

void BucketedGradientReducer::finish_reduction(const Tensor& loss_sums) {
  while (mesh_.data.size() > 1 && started_bucket_count_ < buckets_.size()) start_bucket_reduction();
  while (!pending_reductions_.empty()) reduce_oldest_bucket();
  for (; !pending_all_gathers_.empty(); pending_all_gathers_.pop_front())
    pending_all_gathers_.front().wait();
  // All ranks of a tensor-parallel group have the same `loss_sums`, so only its rank 0 contributes.
  if (!mesh_.tensor.is_root()) loss_sums.zero_();
  loss_sums.copy_(ops::all_reduce(loss_sums, mesh_.world));
}

// GPU reductions are nondeterministic, so replicated (unsharded) weights would diverge without this
// broadcast.
void BucketedGradientReducer::synchronize_weights() {
  ops::P2pBatch broadcasts(mesh_.tensor);
  for (const ops::Parameter& parameter : parameters_) {
    if (!parameter.is_tensor_parallel()) broadcasts.broadcast(0, parameter.master());
  }
  broadcasts.wait();
  if (mesh_.tensor.is_root()) return;
  for (const ops::Parameter& parameter : parameters_) {
    if (!parameter.is_tensor_parallel()) parameter.compute().copy_(parameter.master());
  }
}

Tensor BucketedGradientReducer::compute_squared_norm(const Tensor& gradient) {
  const Tensor sum = gradient.new_zeros({}, at::kDouble);
  for (const Range bucket : buckets_) {
    const Range shard = ops::get_bucket_shard(bucket, mesh_.data.rank(), mesh_.data);
    for (const ops::Parameter& parameter : parameters_) {
      const Range overlap = shard.intersect(parameter.get_flat_range());
      if (overlap.size() == 0 || !(parameter.is_tensor_parallel() || mesh_.tensor.is_root()))
        continue;
      sum.add_(ops::sum_squares(slice(gradient, overlap)));
    }
  }
  return ops::all_reduce(sum, mesh_.world);
}

}  // namespace

at::Tensor GradientReducer::compute_squared_norm(const at::Tensor& gradient) {
  return ops::sum_squares(gradient);
}

std::unique_ptr<GradientReducer> make_gradient_reducer(const Recipe& recipe,
                                                       const distributed::DeviceMesh& mesh,
                                                       const ops::Parameters& parameters) {
  if (mesh.world.size() == 1) return std::make_unique<GradientReducer>();
  return std::make_unique<BucketedGradientReducer>(recipe, mesh, parameters);
}

}  // namespace tandem::train
