#include "tandem/models/layers.h"

#include <cmath>

namespace tandem::models {
namespace {

constexpr int64_t kEmbeddingRowMultiple = 128;

ops::ShardSpec make_table_shard_spec(TableRows rows) {
  return {rows == TableRows::kVocabulary ? ops::ShardSpec::kRows : ops::ShardSpec::kNone};
}

}  // namespace

Linear::Linear(const ParameterScope& scope, int64_t in_features, int64_t out_features,
               const InitConfig& init_config, const ops::ShardSpec& shard_spec, int64_t fused_count,
               double first_part_init_scale)
    : weight(scope.declare("weight", {.shape = {out_features, in_features},
                                      .init_std = init_config.init_std,
                                      .decay = true,
                                      .fused_count = fused_count,
                                      .first_part_init_scale = first_part_init_scale,
                                      .truncated = init_config.truncated,
                                      .shard_spec = shard_spec})),
      bias(init_config.bias
               ? scope.declare("bias", {.shape = {out_features},
                                        .fused_count = fused_count,
                                        .shard_spec = shard_spec.axis == ops::ShardSpec::kRows
                                                          ? shard_spec
                                                          : ops::ShardSpec()})
               : nullptr) {}

Norm::Norm(const ParameterScope& scope, const NormConfig& config)
    : spec_{scope.declare("weight", {.shape = {config.size}, .init_mean = config.init_weight}),
            config.bias ? scope.declare("bias", {.shape = {config.size}}) : nullptr,
            config.eps,
            config.subtract_mean,
            config.use_l2_norm,
            config.is_post_norm} {}

Tensor Norm::operator()(const Tensor& x, const Context& context) const {
  return ops::add_norm(x.to(at::kFloat), {}, spec_, context.layout).out;
}

Linear make_output_projection(const ParameterScope& scope, const SublayerConfig& sublayer_config,
                              int64_t in_features, int64_t granularity) {
  return {scope / "out",
          in_features,
          sublayer_config.hidden_size,
          sublayer_config.output_init,
          {ops::ShardSpec::kColumns, granularity}};
}

Mlp::Mlp(const ParameterScope& scope, const SublayerConfig& sublayer_config,
         const MlpConfig& config)
    : in_(scope / "in", sublayer_config.hidden_size,
          (config.gated ? 2 : 1) * config.intermediate_size, sublayer_config.input_init,
          {ops::ShardSpec::kRows, 1, config.gated ? 2 : 1},
          config.gated && !sublayer_config.is_stored_fused ? 2 : 1),
      out_(make_output_projection(scope, sublayer_config, config.intermediate_size, 1)),
      spec_{config.activation, config.gated, {config.dropout, scope.prefix() + "inner"}},
      dropout_(sublayer_config.output_dropout, scope.prefix()) {}

SublayerOutput Mlp::operator()(const Tensor& x, const Context& context) const {
  ops::ActivationSpec spec{spec_.kind, spec_.gated, context.reseed_dropout(spec_.dropout)};
  spec.dropout.index_offset = in_.weight->get_shard_range().begin;
  return out_.forward_skip_bias(in_.forward_with_activation(x, spec, context.layout),
                                context.reseed_dropout(dropout_));
}

Parameter* declare_table(const ParameterScope& scope, const std::string& name, int64_t row_count,
                         int64_t width, const InitConfig& init_config, TableRows rows) {
  return scope.declare(name, {.shape = {row_count, width},
                              .init_std = init_config.init_std,
                              .decay = true,
                              .row_multiple = kEmbeddingRowMultiple,
                              .is_embedding = true,
                              .truncated = init_config.truncated,
                              .shard_spec = make_table_shard_spec(rows),
                              .has_vocab_dimension = rows == TableRows::kVocabulary,
                              .read_in_float32 = rows != TableRows::kVocabulary});
}

Parameter* declare_head_bias(const ParameterScope& scope, const std::string& name,
                             int64_t row_count, TableRows rows) {
  return scope.declare(name, {.shape = {row_count},
                              .row_multiple = kEmbeddingRowMultiple,
                              .shard_spec = make_table_shard_spec(rows),
                              .has_vocab_dimension = rows == TableRows::kVocabulary});
}

RelativePositionBias::RelativePositionBias(const ParameterScope& scope, int64_t buckets,
                                           int64_t heads, const InitConfig& init_config,
                                           int64_t max_distance, bool causal)
    : embedding(scope.declare("distances", {.shape = {buckets, heads},
                                            .init_std = init_config.init_std,
                                            .decay = true,
                                            .is_embedding = true,
                                            .truncated = init_config.truncated,
                                            .shard_spec = {ops::ShardSpec::kColumns},
                                            .read_in_float32 = true})),
      max_distance(max_distance),
      causal(causal) {}

ops::RelativeBias RelativePositionBias::operator()(const ops::VarlenLayout& layout) const {
  // The buckets of a shorter length are the middle of a longer one's.
  const auto get_middle = [&] {
    const Tensor& all = bucket_cache.back();
    return ops::RelativeBias{embedding, all.narrow(0, all.size(0) / 2 + 1 - layout.max_key_length,
                                                   2 * layout.max_key_length - 1)};
  };
  if (!bucket_cache.empty() && bucket_cache.back().size(0) >= 2 * layout.max_key_length - 1)
    return get_middle();

  const int32_t count = embedding->spec().shape[0] / (causal ? 1 : 2), exact_count = count / 2;
  // The bucket boundaries match transformers' float32 arithmetic.
  const auto log_range =
      static_cast<float>(std::log(static_cast<double>(max_distance) / exact_count));
  const auto compute_bucket = [&](int32_t distance) {
    if (distance < exact_count) return distance;
    const float log_bucket =
        std::log(static_cast<float>(distance) / exact_count) / log_range * (count - exact_count);
    return std::min(count - 1, exact_count + static_cast<int32_t>(log_bucket));
  };
  std::vector<int32_t> buckets;
  const auto length = static_cast<int32_t>(std::bit_ceil<uint64_t>(layout.max_key_length));
  for (int32_t relative_position = 1 - length; relative_position < length; ++relative_position) {
    buckets.push_back(relative_position <= 0 ? compute_bucket(-relative_position)
                      : causal               ? 0
                                             : count + compute_bucket(relative_position));
  }
  bucket_cache.push_back(ops::upload(buckets, layout.positions.device()));
  return get_middle();
}

ops::ActivationKind read_activation(const Config& config, const std::string& key,
                                    const std::string& default_value) {
  using enum ops::ActivationKind;
  return config.get_choice<ops::ActivationKind>(key, default_value,
                                                {{"gelu_new", kGeluTanh},
                                                 {"gelu_pytorch_tanh", kGeluTanh},
                                                 {"gelu_fast", kGeluTanh},
                                                 {"gelu", kGelu},
                                                 {"relu", kRelu},
                                                 {"silu", kSilu},
                                                 {"swish", kSilu}});
}

}  // namespace tandem::models
