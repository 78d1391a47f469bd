#pragma once

#include "tandem/models/config.h"
#include "tandem/ops/ops.h"

namespace tandem::models {

// NeoX-style RoPE over all channels of a head, with transformers' scaling methods.
class RotaryEmbedding {
 public:
  RotaryEmbedding(const Config& config, int64_t head_size, int64_t max_sequence_length);
  ops::Rope operator()(const ops::VarlenLayout& layout) const;

 private:
  std::vector<double> inv_freq_;        // radians per position, for each channel pair
  mutable at::Tensor device_inv_freq_;  // a copy on the model's device
  double attention_factor_ = 1;
};

// For Family::prepare_overrides. The base stays as it was unless it is overridden too.
void prepare_rope_overrides(Config& config, const nlohmann::json& overrides);

// Sets the scaling parameters that transformers requires.
void make_rope_defaults_explicit(Config& config, int64_t max_sequence_length);

}  // namespace tandem::models
