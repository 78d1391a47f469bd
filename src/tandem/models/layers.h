// The layers that families share. Activations are [tokens, width].
#pragma once

#include "tandem/models/config.h"
#include "tandem/models/residual.h"

namespace tandem::models {

using ops::Parameter;
using ops::ParameterScope;

// A matrix's initialization, and whether the layer has a bias.
struct InitConfig {
  double init_std = 0;
  bool bias = true;
  bool truncated = false;
};

struct Linear {
  // See ParameterSpec for the last three.
  Linear(const ParameterScope& scope, int64_t in_features, int64_t out_features,
         const InitConfig& init_config, const ops::ShardSpec& shard_spec = {},
         int64_t fused_count = 1, double first_part_init_scale = 1);

  Tensor operator()(const Tensor& x) const { return ops::linear(x, *weight, bias); }
  // Defers the bias to the next op, which adds it without another pass.
  SublayerOutput forward_skip_bias(const Tensor& x, const ops::Dropout& dropout = {}) const {
    return {ops::linear(x, *weight, nullptr), bias, dropout};
  }
  Tensor forward_with_activation(const Tensor& x, const ops::ActivationSpec& spec,
                                 const ops::VarlenLayout& layout) const {
    return ops::activate(forward_skip_bias(x).value, bias, spec, layout);
  }

  Parameter* weight;
  Parameter* bias;
};

// LayerNorm by default. See ops::NormSpec.
struct NormConfig {
  int64_t size;  // of the weight and bias
  double eps;
  bool bias = true, subtract_mean = true, use_l2_norm = false, is_post_norm = false;
  double init_weight = 1;
};

class Norm {
 public:
  Norm(const ParameterScope& scope, const NormConfig& config);
  Tensor operator()(Residual& x, const Context& context) const { return x.norm(spec_, context); }
  // Normalizes a tensor that is not part of a residual stream.
  Tensor operator()(const Tensor& x, const Context& context) const;
  const ops::NormSpec& spec() const { return spec_; }

 private:
  ops::NormSpec spec_;
};

// The settings that attention and MLP sublayers have in common.
struct SublayerConfig {
  int64_t hidden_size;
  InitConfig input_init, output_init;
  double output_dropout = 0;
  bool is_stored_fused = false;  // files store q, k and v, or a gated MLP's inputs, as one matrix
};

// A sublayer's last matrix. Tensor parallelism shards its inputs in multiples of `granularity`.
Linear make_output_projection(const ParameterScope& scope, const SublayerConfig& sublayer_config,
                              int64_t in_features, int64_t granularity);

struct AttentionShape {
  int64_t heads, head_size;
  double scale, dropout;
  bool causal = true;
  double query_gain = 1;  // multiplies the initial query weights
  kernels::LocalMask2d sight;
  int64_t group = 1;  // query heads per key/value head

  int64_t width() const { return heads * head_size; }
};

struct AttentionOptions {
  // The queries get a matrix of their own, as cross-attention needs. Grouped-query attention and
  // `head_norm` imply it; otherwise q, k and v are one matrix.
  bool has_separate_query = false;
  std::optional<NormConfig> head_norm;  // QK-norm: for each head of the queries and of the keys
};

// Multi-head or grouped-query attention.
class Attention {
 public:
  Attention(const ParameterScope& scope, const SublayerConfig& sublayer_config,
            const AttentionShape& shape, const AttentionOptions& options = {});
  // Self-attention. Reads RoPE and the relative position bias from the context.
  SublayerOutput operator()(const Tensor& x, const Context& context) const;
  // Cross-attention, which needs `has_separate_query`. With a cache, only the first call reads
  // `source`.
  SublayerOutput operator()(const Tensor& x, const Tensor& source, const Context& context) const;

 private:
  // For the heads of this rank, with the dropout masks of this use of the layer.
  ops::AttentionSpec get_local_spec(const Context& context) const;
  Tensor attend_with_separate_query(const Tensor& x, const ops::AttentionSpec& spec,
                                    const Context& context) const;
  ops::HeadNorm get_head_norm(const Norm& norm) const;
  Tensor normalize_heads(const Norm& norm, const Tensor& x, const Context& context) const;

  Linear in_;  // q, or q, k and v
  std::optional<Linear> kv_;
  Linear out_;
  std::optional<Norm> q_norm_, k_norm_;
  AttentionShape shape_;
  ops::AttentionSpec spec_;
  ops::Dropout dropout_;
};
using SelfAttention = Attention;

struct MlpConfig {
  int64_t intermediate_size;
  ops::ActivationKind activation;
  bool gated = false;
  double dropout = 0;  // of the intermediate activations
};

class Mlp {
 public:
  Mlp(const ParameterScope& scope, const SublayerConfig& sublayer_config, const MlpConfig& config);
  SublayerOutput operator()(const Tensor& x, const Context& context) const;

 private:
  Linear in_, out_;
  ops::ActivationSpec spec_;
  ops::Dropout dropout_;
};

// What the rows of an embedding or a head stand for. Those of the vocabulary are sharded by tensor
// parallelism, and grow when tokens are added.
enum class TableRows { kVocabulary, kOther };

// [row_count, width], for an embedding or a head.
Parameter* declare_table(const ParameterScope& scope, const std::string& name, int64_t row_count,
                         int64_t width, const InitConfig& init_config,
                         TableRows rows = TableRows::kVocabulary);
// [row_count], for a head.
Parameter* declare_head_bias(const ParameterScope& scope, const std::string& name,
                             int64_t row_count, TableRows rows = TableRows::kVocabulary);

// T5's relative positions: a learned bias for each head and distance bucket. Half the buckets
// contain one distance each, and the rest grow logarithmically up to `max_distance`.
struct RelativePositionBias {
  RelativePositionBias(const ParameterScope& scope, int64_t buckets, int64_t heads,
                       const InitConfig& init_config, int64_t max_distance, bool causal);
  ops::RelativeBias operator()(const ops::VarlenLayout& layout) const;

  Parameter* embedding;  // [buckets, heads]
  int64_t max_distance;
  bool causal;  // otherwise each direction gets half of the buckets
  // Bucket indices on the device, for increasing lengths. A CUDA graph may still read an earlier
  // entry.
  mutable std::vector<Tensor> bucket_cache;
};

// Reads the activation at `key`, by its name in transformers.
ops::ActivationKind read_activation(const Config& config, const std::string& key,
                                    const std::string& default_value);

}  // namespace tandem::models
