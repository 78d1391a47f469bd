#pragma once

#include <cstdint>
#include <span>

namespace tandem::generation {

// Applied in this order, as transformers does.
struct SamplingOptions {
  double temperature = 1;  // 0 selects greedy decoding
  int64_t top_k = 50;      // 0 keeps all tokens
  double top_p = 1;        // the token that crosses the threshold is kept
};

// Samples a token by inverting the CDF at `uniform`, in [0, 1). Among equal logits, the lower id
// ranks higher.
int32_t sample_token(std::span<const float> logits, const SamplingOptions& sampling,
                     double uniform);

}  // namespace tandem::generation
