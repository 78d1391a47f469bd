// Computes the partition and the clip factors of a ReducePlan.
#pragma once

#include <span>

#include "tandem/swarm/protocol/messages.h"

namespace tandem::swarm {

// Returns the fraction of the vector that each reducer sums, such that the slowest finishes
// soonest. Of n peers that all send and receive a full vector, one with the fraction f transfers 1
// + (n - 2) f vectors each way; one that only reduces transfers n f.
struct ReducerCapacity {
  double bandwidth;
  bool is_reduce_only;
};
std::vector<double> partition_by_bandwidth(std::span<const ReducerCapacity> reducers,
                                           int64_t peer_count);

// Returns the factor of each contribution: 1, unless its norm exceeds `bound` times the median,
// weighted by target count, of the norms that the contributions imply for one with its target
// count.
std::vector<float> compute_clip_factors(std::span<const Contribution* const> contributions,
                                        double bound);

}  // namespace tandem::swarm
