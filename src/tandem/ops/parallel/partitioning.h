// Assigns replicated or sharded parameters to owner ranks, and gathers and scatters their shards.
#pragma once

#include <functional>
#include <map>

#include "tandem/ops/parallel/collectives.h"
#include "tandem/ops/parameter.h"

namespace tandem::ops {

using distributed::DeviceMesh;

inline Tensor slice(const Tensor& flat, Range range) {
  return flat.slice(0, range.begin, range.end);
}

// Partitions the flat buffers into communication buckets, in the order in which a backward pass
// completes them. No bucket mixes parameters with and without weight decay.
std::vector<Range> make_buckets(const Parameters& parameters);

// The shard of `bucket` whose gradient `rank` reduces.
Range get_bucket_shard(Range bucket, int rank, const ProcessGroup& group);

// Assigns each parameter to one of `rank_count` ranks, balancing the number of elements.
using OwnerMap = std::map<const Parameter*, int>;
OwnerMap assign_owner_ranks(const Parameters& parameters, int rank_count,
                            bool include_frozen = false);

// For a tensor that is sharded like `parameter`: adds to `batch` the operations that gather the
// shards to `root`, or scatter them from it. Only `root` needs `full_tensor`.
void gather(const Parameter& parameter, const Tensor& shard, int root, const Tensor& full_tensor,
            P2pBatch& batch);
void scatter(const Parameter& parameter, const Tensor& full_tensor, int root, const Tensor& shard,
             P2pBatch& batch);

// Returns the full tensors of the parameters that `owners` assigns to this world rank. `get_shard`
// is called on the ranks in the owner's tensor-parallel group. Unsharded tensors are not copied.
using FullTensors = std::map<const Parameter*, Tensor>;
FullTensors gather_to_owners(const Parameters& parameters, const OwnerMap& owners,
                             const DeviceMesh& mesh,
                             const std::function<Tensor(const Parameter&)>& get_shard);

}  // namespace tandem::ops
