#include "tandem/ops/parallel/partitioning.h"

#include <algorithm>

#include "tandem/core/integers.h"

namespace tandem::ops {
namespace {

// In elements: a multiple of the cache line and vector sizes, in bf16 and fp16 too.
constexpr int64_t kShardAlignment = 128;

std::vector<const Parameter*> list_parameters(const Parameters& parameters, bool include_frozen) {
  std::vector<const Parameter*> list;
  for (const Parameter& parameter : parameters) list.push_back(&parameter);
  for (const Parameter& parameter : parameters.frozen()) {
    if (include_frozen) list.push_back(&parameter);
  }
  return list;
}

}  // namespace

std::vector<Range> make_buckets(const Parameters& parameters) {
  constexpr int64_t kMaxBucketSize = 8 << 20, kMinBucketCount = 8;
  const int64_t total = parameters.master().numel(), decayed_size = parameters.decayed_size();
  const int64_t size =
      std::min(kMaxBucketSize, round_up(ceil_div(total, kMinBucketCount), kShardAlignment));
  std::vector<Range> result;
  for (const Range region : {Range{0, decayed_size}, Range{decayed_size, total}}) {
    for (int64_t end = region.end; end > region.begin; end -= size) {
      result.push_back(Range{end - size, end}.intersect(region));
    }
  }
  return result;
}

Range get_bucket_shard(Range bucket, int rank, const ProcessGroup& group) {
  const auto [begin, end] =
      distributed::partition_range(ceil_div(bucket.size(), kShardAlignment), rank, group.size());
  return {std::min(bucket.end, bucket.begin + begin * kShardAlignment),
          std::min(bucket.end, bucket.begin + end * kShardAlignment)};
}

OwnerMap assign_owner_ranks(const Parameters& parameters, int rank_count, bool include_frozen) {
  std::vector<const Parameter*> largest_first = list_parameters(parameters, include_frozen);
  std::ranges::stable_sort(largest_first, std::greater(), &Parameter::full_numel);
  OwnerMap owners;
  std::vector<int64_t> loads(rank_count);
  for (const Parameter* parameter : largest_first) {
    const auto min_load = std::ranges::min_element(loads);
    *min_load += parameter->full_numel();
    owners[parameter] = min_load - loads.begin();
  }
  return owners;
}

void gather(const Parameter& parameter, const Tensor& shard, int root, const Tensor& full_tensor,
            P2pBatch& batch) {
  const ProcessGroup& group = parameter.group();
  batch.send(root, shard);
  for (int rank = 0; group.rank() == root && rank < group.size(); ++rank) {
    batch.receive(rank, parameter.get_shard(full_tensor, rank));
  }
}

void scatter(const Parameter& parameter, const Tensor& full_tensor, int root, const Tensor& shard,
             P2pBatch& batch) {
  const ProcessGroup& group = parameter.group();
  for (int rank = 0; group.rank() == root && rank < group.size(); ++rank) {
    batch.send(rank, parameter.get_shard(full_tensor, rank));
  }
  batch.receive(root, shard);
}

FullTensors gather_to_owners(const Parameters& parameters, const OwnerMap& owners,
                             const DeviceMesh& mesh,
                             const std::function<Tensor(const Parameter&)>& get_shard) {
  FullTensors full_tensors;
  P2pBatch batch(mesh.tensor);
  for (const Parameter* entry : list_parameters(parameters, /*include_frozen=*/true)) {
    if (!owners.contains(entry)) continue;
    const Parameter& parameter = *entry;
    const int owner_rank = owners.at(entry);
    if (owner_rank / mesh.tensor.size() != mesh.data.rank()) continue;
    const Tensor shard = get_shard(parameter);
    Tensor full_tensor;
    if (owner_rank == mesh.world.rank()) {
      full_tensor = full_tensors[&parameter] =
          parameter.is_tensor_parallel() ? shard.new_empty(parameter.spec().shape) : shard;
    }
    if (parameter.is_tensor_parallel())
      gather(parameter, shard, owner_rank % mesh.tensor.size(), full_tensor, batch);
  }
  batch.wait();
  return full_tensors;
}

}  // namespace tandem::ops
