#include <algorithm>

#include "tandem/ops/ops.h"
#include "tandem/optim/factories.h"

namespace tandem::optim {
namespace {

using at::Tensor;
using ops::slice;

constexpr const char* kMomentSuffixes[] = {"/first_moment", "/second_moment"};

class FlatAdamW final : public Optimizer {
 public:
  FlatAdamW(const OptimizerOptions& options, const ops::Parameters& parameters,
            const ShardingConfig& sharding)
      : Optimizer(options, parameters, sharding),
        group_(sharding.sharded ? sharding.mesh.data : ops::ProcessGroup()),
        buckets_(ops::make_buckets(parameters)) {
    std::ranges::sort(buckets_, {}, &Range::begin);
    int64_t size = 0;
    for (const Range bucket : buckets_) {
      moment_offsets_.push_back(size);
      size += get_local_shard(bucket).size();
    }
    moments_ = parameters.master().new_zeros({2, size});
  }

  State get_state() const override {
    const ops::DeviceMesh& mesh = sharding_.mesh;
    const ops::OwnerMap owners = ops::assign_owner_ranks(parameters_, mesh.world.size());
    State state;
    for (const int moment : {0, 1}) {
      const ops::FullTensors shards = gather_moment(moment, owners);
      const auto get_shard = [&](const ops::Parameter& parameter) { return shards.at(&parameter); };
      for (const auto& [parameter, full_tensor] :
           ops::gather_to_owners(parameters_, owners, mesh, get_shard)) {
        state[parameter->name() + kMomentSuffixes[moment]] = full_tensor;
      }
    }
    return state;
  }

  void restore(const Reader& read) override {
    for (const int moment : {0, 1}) {
      for (const ops::Parameter& parameter : parameters_) {
        const Tensor full_tensor =
            read(parameter.name() + kMomentSuffixes[moment], parameter.spec().shape, at::kFloat);
        const Tensor shard = parameter.get_shard(full_tensor, parameter.group().rank()).reshape(-1);
        for_each_overlap(parameter, group_.rank(), [&](Range shard_range, Range moment_range) {
          slice(moments_[moment], moment_range).copy_(slice(shard, shard_range));
        });
      }
    }
  }

 private:
  Range get_local_shard(Range bucket) const {
    return ops::get_bucket_shard(bucket, group_.rank(), group_);
  }

  // Calls visit(range in the parameter's shard, range in `moments_`) for each range that `rank`
  // updates. The second argument is valid only if `rank` is this rank.
  template <typename Visit>
  void for_each_overlap(const ops::Parameter& parameter, int rank, const Visit& visit) const {
    const Range flat_range = parameter.get_flat_range();
    size_t i =
        std::ranges::upper_bound(buckets_, flat_range.begin, {}, &Range::end) - buckets_.begin();
    for (; i < buckets_.size() && buckets_[i].begin < flat_range.end; ++i) {
      const Range bucket_shard = ops::get_bucket_shard(buckets_[i], rank, group_),
                  overlap = bucket_shard.intersect(flat_range);
      if (overlap.size() == 0) continue;
      const int64_t shift = moment_offsets_[i] - bucket_shard.begin;
      visit(Range{overlap.begin - flat_range.begin, overlap.end - flat_range.begin},
            Range{overlap.begin + shift, overlap.end + shift});
    }
  }

  // Gathers one moment of this rank's tensor-parallel shard of each parameter whose owner is in its
  // tensor-parallel group.
  ops::FullTensors gather_moment(int moment, const ops::OwnerMap& owners) const {
    ops::FullTensors shards;
    ops::P2pBatch batch(group_);
    for (const ops::Parameter& parameter : parameters_) {
      if (group_.size() == 1) {
        shards[&parameter] = parameter.view(moments_[moment]);
        continue;
      }
      const int root = owners.at(&parameter) / sharding_.mesh.tensor.size();
      for_each_overlap(parameter, group_.rank(), [&](Range /*shard_range*/, Range moment_range) {
        batch.send(root, slice(moments_[moment], moment_range));
      });
      if (root != group_.rank()) continue;
      const Tensor shard = shards[&parameter] = moments_.new_empty(parameter.shape());
      for (int rank = 0; rank < group_.size(); ++rank) {
        for_each_overlap(parameter, rank, [&](Range shard_range, Range /*moment_range*/) {
          batch.receive(rank, slice(shard.view(-1), shard_range));
        });
      }
    }
    batch.wait();
    return shards;
  }

  void apply(int64_t step_number, double lr, double gradient_scale) override {
    const Tensor &master = parameters_.master(), &compute = parameters_.compute();
    std::deque<ops::P2pBatch> broadcasts;
    for (size_t i = 0; i < buckets_.size(); ++i) {
      const Range bucket_shard = get_local_shard(buckets_[i]),
                  moment_range{moment_offsets_[i], moment_offsets_[i] + bucket_shard.size()};
      const bool decays = buckets_[i].begin < parameters_.decayed_size();
      ops::adamw({slice(master, bucket_shard), slice(compute, bucket_shard),
                  slice(parameters_.gradient(), bucket_shard), slice(moments_[0], moment_range),
                  slice(moments_[1], moment_range)},
                 {step_number, lr, options_.beta1, options_.beta2, options_.get_epsilon(),
                  decays ? options_.weight_decay : 0, gradient_scale});
      ops::P2pBatch& batch = broadcasts.emplace_back(group_);
      for (int rank = 0; rank < group_.size(); ++rank) {
        batch.broadcast(rank, slice(master, ops::get_bucket_shard(buckets_[i], rank, group_)));
      }
      batch.start();
    }
    for (size_t i = 0; group_.size() > 1 && i < buckets_.size(); ++i) {
      broadcasts[i].wait();
      slice(compute, buckets_[i]).copy_(slice(master, buckets_[i]));
    }
  }

  ops::ProcessGroup group_;
  std::vector<Range> buckets_;
  // This rank's shards of the buckets, concatenated. Without sharding, that is the layout of the
  // flat buffers.
  Tensor moments_;
  std::vector<int64_t> moment_offsets_;
};

}  // namespace

std::unique_ptr<Optimizer> create_flat_adamw(const OptimizerOptions& options,
                                             const ops::Parameters& parameters,
                                             const ShardingConfig& sharding) {
  return std::make_unique<FlatAdamW>(options, parameters, sharding);
}

int64_t estimate_flat_adamw_bytes(const OptimizerOptions& /*options*/,
                                  const ops::Parameters& parameters,
                                  const ShardingConfig& sharding) {
  return 2 * sizeof(float) * parameters.local_parameter_count() /
         (sharding.sharded ? sharding.mesh.data.size() : 1);
}

}  // namespace tandem::optim
