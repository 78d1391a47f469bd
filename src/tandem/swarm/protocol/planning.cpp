#include "tandem/swarm/protocol/planning.h"

#include <algorithm>
#include <numeric>

namespace tandem::swarm {

std::vector<double> partition_by_bandwidth(std::span<const ReducerCapacity> reducers,
                                           int64_t peer_count) {
  std::vector<double> fractions(reducers.size());
  const auto fill_fractions = [&](double seconds) {
    std::ranges::transform(reducers, fractions.begin(), [&](const ReducerCapacity& capacity) {
      const double transferred = seconds * capacity.bandwidth;
      if (capacity.is_reduce_only) return transferred / peer_count;
      return std::max(0.0, transferred - 1) / std::max<int64_t>(1, peer_count - 2);
    });
    return std::reduce(fractions.begin(), fractions.end());
  };
  double low = 0, high = (peer_count + 1) /
                         std::ranges::max(reducers, {}, &ReducerCapacity::bandwidth).bandwidth;
  for (int i = 0; i < 40; ++i)
    (fill_fractions((low + high) / 2) < 1 ? low : high) = (low + high) / 2;
  const double sum = fill_fractions(high);
  for (double& fraction : fractions) fraction /= sum;
  return fractions;
}

std::vector<float> compute_clip_factors(std::span<const Contribution* const> contributions,
                                        double bound) {
  std::vector<float> factors;
  for (const Contribution* contribution : contributions) {
    // The norm of a sum grows at most linearly with the number of summands.
    std::vector<std::pair<double, int64_t>> implied_norms;
    int64_t target_count = 0;
    for (const Contribution* other : contributions) {
      if (other->stats.target_count == 0 || other->norm == 0) continue;
      const double ratio = 1.0 * contribution->stats.target_count / other->stats.target_count;
      implied_norms.emplace_back(other->norm * std::max(1.0, ratio), other->stats.target_count);
      target_count += other->stats.target_count;
    }
    std::ranges::sort(implied_norms);
    int64_t cumulative_count = 0;
    const auto median = std::ranges::find_if(implied_norms, [&](const auto& entry) {
      return 2 * (cumulative_count += entry.second) >= target_count;
    });
    const double limit = median == implied_norms.end() ? 0 : bound * median->first;
    factors.push_back(contribution->norm > limit ? limit / contribution->norm : 1);
  }
  return factors;
}

}  // namespace tandem::swarm
