// The decoder-only transformer that all causal language models share.
#pragma once

#include <functional>

#include "tandem/models/family.h"

namespace tandem::models {

struct DecoderConfig {
  struct RelativeBiasConfig {
    int64_t bucket_count, max_distance;
    InitConfig init;
  };

  int64_t vocab_size, max_sequence_length, hidden_size, layer_count;

  InitConfig embedding_init;
  bool has_embedding_bias = false;
  double embedding_dropout = 0;
  // Applies that dropout in a pass of its own, as a bias implies. The gradient rounds differently,
  // so a family that changed this would not resume its stored runs exactly.
  bool has_unfused_embedding_dropout = false;

  // Position information, in any combination: a learned embedding, RoPE, or a relative bias.
  std::optional<InitConfig> position_embedding_init;
  std::function<ops::Rope(const ops::VarlenLayout&)> make_rope;
  std::optional<RelativeBiasConfig> relative_bias;

  NormConfig norm;
  SublayerConfig attention_sublayer;
  AttentionShape attention;
  AttentionOptions attention_options;
  // Optional: changes `attention` for one layer.
  std::function<void(int64_t layer, AttentionShape& shape)> adjust_attention;
  SublayerConfig mlp_sublayer;
  MlpConfig mlp;
  // Attention and the MLP read the output of one norm, and not one after the other.
  bool has_parallel_blocks = false;

  std::optional<InitConfig> head_init;  // empty if the head is tied to the token embedding
  bool has_head_bias = false;
  kernels::ZLoss z_loss;
  bool reports_last_target_loss = false;
};

// `config` is the config.json that `decoder_config` was read from.
std::unique_ptr<Model> make_decoder(const Config& config, DecoderConfig decoder_config);

// Family::objectives for a decoder.
std::vector<data::Objective> get_decoder_objectives();

}  // namespace tandem::models
