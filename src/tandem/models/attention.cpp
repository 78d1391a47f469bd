#include <ATen/ops/cat.h>
#include <ATen/ops/rms_norm.h>

#include "tandem/models/layers.h"
#include "tandem/ops/autograd.h"
#include "tandem/ops/parallel/collectives.h"

namespace tandem::models {
namespace {

bool has_separate_query(const AttentionShape& shape, const AttentionOptions& options) {
  return options.has_separate_query || shape.group > 1 || options.head_norm;
}

Linear make_input_projection(const ParameterScope& scope, const SublayerConfig& config,
                             const AttentionShape& shape, const AttentionOptions& options) {
  const bool is_query_only = has_separate_query(shape, options);
  const int64_t part_count = is_query_only ? 1 : 3;
  return {scope / (is_query_only ? "q" : "qkv"),
          config.hidden_size,
          part_count * shape.width(),
          config.input_init,
          {.axis = ops::ShardSpec::kRows,
           .granularity = shape.group * shape.head_size,
           .block_count = part_count},
          config.is_stored_fused ? 1 : part_count,
          shape.query_gain};
}

std::optional<Linear> make_kv_projection(const ParameterScope& scope, const SublayerConfig& config,
                                         const AttentionShape& shape,
                                         const AttentionOptions& options) {
  if (!has_separate_query(shape, options)) return std::nullopt;
  return Linear(scope / "kv", config.hidden_size, 2 * shape.width() / shape.group,
                config.input_init,
                {.axis = ops::ShardSpec::kRows, .granularity = shape.head_size, .block_count = 2},
                /*fused_count=*/2);
}

// A layer's cached keys and values; undefined if the context has no cache.
Tensor get_kv_cache(const void* layer, const Tensor& like, int64_t width, const Context& context) {
  if (context.cache == nullptr) return {};
  Tensor& layer_cache = context.cache->layers[{layer, context.reuse_index}];
  if (!layer_cache.defined()) layer_cache = like.new_zeros({context.cache->slot_count, width});
  return layer_cache;
}

}  // namespace

Attention::Attention(const ParameterScope& scope, const SublayerConfig& sublayer_config,
                     const AttentionShape& shape, const AttentionOptions& options)
    : in_(make_input_projection(scope, sublayer_config, shape, options)),
      kv_(make_kv_projection(scope, sublayer_config, shape, options)),
      out_(make_output_projection(scope, sublayer_config, shape.width(),
                                  shape.group * shape.head_size)),
      shape_(shape),
      spec_{.head_count = shape.heads,
            .scale = shape.scale,
            .causal = shape.causal,
            .dropout = {shape.dropout, scope.prefix() + "weights"},
            .local_mask = shape.sight},
      dropout_(sublayer_config.output_dropout, scope.prefix()) {
  if (!options.head_norm) return;
  q_norm_.emplace(scope / "q_norm", *options.head_norm);
  k_norm_.emplace(scope / "k_norm", *options.head_norm);
}

SublayerOutput Attention::operator()(const Tensor& x, const Context& context) const {
  ops::AttentionSpec spec = get_local_spec(context);
  spec.bias = context.bias;
  Tensor attended;
  if (kv_) {
    attended = attend_with_separate_query(x, spec, context);
  } else {
    Tensor qkv = in_(x);
    if (context.rope.cos_sin.defined()) qkv = ops::apply_rope(qkv, spec.head_count, context.rope);
    attended = ops::self_attention(qkv, spec, context.layout,
                                   get_kv_cache(this, x, qkv.size(1) / 3 * 2, context));
  }
  return out_.forward_skip_bias(attended, context.reseed_dropout(dropout_));
}

SublayerOutput Attention::operator()(const Tensor& x, const Tensor& source,
                                     const Context& context) const {
  Tensor uncached;
  Tensor& kv =
      context.cache != nullptr ? context.cache->layers[{this, context.reuse_index}] : uncached;
  if (!kv.defined()) kv = kv_.value()(source);
  return out_.forward_skip_bias(
      ops::cross_attention(in_(x), kv, get_local_spec(context), *context.cross_attention_layout),
      context.reseed_dropout(dropout_));
}

ops::AttentionSpec Attention::get_local_spec(const Context& context) const {
  const Range rows = in_.weight->get_shard_range();
  ops::AttentionSpec spec = spec_;
  spec.head_count = rows.size() / shape_.head_size;
  spec.dropout = context.reseed_dropout(spec.dropout);
  spec.dropout.index_offset = rows.begin / shape_.head_size;
  return spec;
}

Tensor Attention::attend_with_separate_query(const Tensor& x, const ops::AttentionSpec& spec,
                                             const Context& context) const {
  const std::vector<Tensor> projected =
      ops::project(x, {{in_.weight, in_.bias}, {kv_->weight, kv_->bias}});
  Tensor q = projected[0], kv = projected[1];
  const bool has_rope = context.rope.cos_sin.defined();
  ops::HeadNorm q_norm, k_norm;
  if (q_norm_ && has_rope && ops::can_fuse_head_norm(x, shape_.head_size)) {
    q_norm = get_head_norm(*q_norm_);
    k_norm = get_head_norm(*k_norm_);
  } else if (q_norm_) {
    const std::vector<Tensor> keys_and_values = kv.chunk(2, 1);
    q = normalize_heads(*q_norm_, q, context);
    kv = at::cat({normalize_heads(*k_norm_, keys_and_values[0], context), keys_and_values[1]}, 1);
  }
  if (has_rope) {
    q = ops::apply_rope(q, spec.head_count, context.rope, /*part_count=*/1, q_norm);
    kv =
        ops::apply_rope(kv, spec.head_count / shape_.group, context.rope, /*part_count=*/2, k_norm);
  }
  return ops::grouped_attention(q, kv, spec, context.layout,
                                get_kv_cache(this, x, kv.size(1), context));
}

ops::HeadNorm Attention::get_head_norm(const Norm& norm) const {
  // Each rank has different heads, so the weight's gradient is summed over the ranks.
  return {ops::copy_to_tensor_parallel_region(ops::get_master_with_grad(*norm.spec().weight),
                                              in_.weight->group()),
          norm.spec().eps};
}

Tensor Attention::normalize_heads(const Norm& norm, const Tensor& x, const Context& context) const {
  const Tensor heads = x.reshape({-1, shape_.head_size});
  if (!in_.weight->is_tensor_parallel()) return norm(heads, context).view(x.sizes());
  const auto [weight, eps] = get_head_norm(norm);
  return at::rms_norm(heads.to(at::kFloat), {shape_.head_size}, weight, eps)
      .to(x.scalar_type())
      .view(x.sizes());
}

}  // namespace tandem::models
