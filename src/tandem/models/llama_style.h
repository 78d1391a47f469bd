// What the decoders that derive from Llama have in common in transformers: the config keys and the
// state-dict keys for RMSNorm, RoPE, grouped-query attention and a gated MLP.
#pragma once

#include "tandem/models/decoder.h"

namespace tandem::models {

// The defaults of a config class in transformers.
struct LlamaStyleDefaults {
  int64_t vocab_size, max_sequence_length, intermediate_size;
  std::optional<int64_t> head_size;  // empty for hidden_size / num_attention_heads
};

// The result has no biases.
DecoderConfig read_llama_style_config(const Config& config, const LlamaStyleDefaults& defaults);

// Gives q, k, v and the output projection a bias if the config sets `attention_bias`.
void read_attention_bias(const Config& config, DecoderConfig& decoder);

// `architecture` is transformers' class, and `create` calls `make_decoder`.
Family make_llama_style_family(std::string model_type, std::string architecture,
                               std::unique_ptr<Model> (*create)(const Config& config));

}  // namespace tandem::models
