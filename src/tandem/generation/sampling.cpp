#include "tandem/generation/sampling.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>
#include <vector>

namespace tandem::generation {

int32_t sample_token(std::span<const float> logits, const SamplingOptions& sampling,
                     double uniform) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw std::runtime_error(
        "the model produced logits that are not finite; its weights are corrupt, or overflow this "
        "precision");
  }
  const auto max_logit = std::ranges::max_element(logits);
  if (sampling.temperature == 0) return max_logit - logits.begin();

  std::vector<int32_t> ids(logits.size());
  std::ranges::iota(ids, 0);
  const auto is_more_likely = [&](int32_t a, int32_t b) {
    return logits[a] > logits[b] || (logits[a] == logits[b] && a < b);
  };
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(ids)) {
    std::ranges::partial_sort(ids, ids.begin() + sampling.top_k, is_more_likely);
    ids.resize(sampling.top_k);
  } else if (sampling.top_p < 1) {
    std::ranges::sort(ids, is_more_likely);
  }

  std::vector<double> cumulative;
  cumulative.reserve(ids.size());
  double total = 0;
  for (const int32_t id : ids) {
    cumulative.push_back(total += std::exp((logits[id] - *max_logit) / sampling.temperature));
  }
  const double kept_mass = *std::ranges::lower_bound(cumulative, sampling.top_p * total);
  return ids[std::ranges::upper_bound(cumulative, uniform * kept_mass) - cumulative.begin()];
}

}  // namespace tandem::generation
