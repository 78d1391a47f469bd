#include "tandem/ops/reference.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/gelu.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/silu.h>

#include <cmath>
#include <limits>

#include "tandem/ops/autograd.h"

namespace tandem::ops::reference {
namespace {

// core/random.h's stream_bits, in the low halves of int64 values.
Tensor stream_bits(const Tensor& stream, const Tensor& index) {
  const auto mask_to_32_bits = [](const Tensor& x) { return x.bitwise_and(int64_t{0xFFFFFFFF}); };
  const auto xor_shift = [](const Tensor& x, int bits) {
    return x.bitwise_xor(x.bitwise_right_shift(bits));
  };
  Tensor x = mask_to_32_bits(stream + index * int64_t{kStreamIncrement});
  x = mask_to_32_bits(xor_shift(x, 16) * int64_t{kMix32First});
  x = mask_to_32_bits(xor_shift(x, 15) * int64_t{kMix32Second});
  return xor_shift(x, 16);
}

Tensor make_indices(int64_t count, const Tensor& like) {
  return at::arange(count, like.options().dtype(at::kLong));
}

// [tokens]
Tensor compute_token_streams(const Dropout& dropout, const VarlenLayout& layout) {
  const Tensor keys = layout.token_keys.to(at::kLong);
  return stream_bits(keys, keys.new_full({1}, int64_t{dropout.salt})) +
         int64_t{dropout.index_offset * kStreamIncrement};
}

// `streams` has the shape of x without its last dimension.
Tensor apply_dropout(const Tensor& x, const Tensor& streams,
                     const kernels::Dropout& kernel_dropout) {
  const Tensor bits = stream_bits(streams.unsqueeze(-1), make_indices(x.size(-1), x));
  return x * (bits >= int64_t{kernel_dropout.threshold}) * kernel_dropout.scale;
}

Tensor apply_dropout(const Tensor& x, const Dropout& dropout, const VarlenLayout& layout) {
  return layout.has_dropout(dropout) ? apply_dropout(x, compute_token_streams(dropout, layout),
                                                     layout.make_kernel_dropout(dropout))
                                     : x;
}

// In float32.
Tensor add_bias(const Tensor& x, Parameter* bias) {
  return bias != nullptr ? x.to(at::kFloat) + get_master_with_grad(*bias) : x.to(at::kFloat);
}

// Returns [queries, keys], true where masked. The inputs are grid cell indices, which are negative
// in the prefix.
Tensor compute_local_mask(const Tensor& queries, const Tensor& keys,
                          const kernels::LocalMask2d& local_mask) {
  const Tensor query_column = queries.unsqueeze(1);
  const Tensor up =
      query_column.div(local_mask.grid_size, "floor") - keys.div(local_mask.grid_size, "floor");
  const Tensor left = query_column % local_mask.grid_size - keys % local_mask.grid_size;
  return (keys >= 0) &
         ((up > local_mask.up) | (left > local_mask.left) | (left < -local_mask.right));
}

Tensor apply_activation(ActivationKind kind, const Tensor& x) {
  if (kind == ActivationKind::kIdentity) return x;
  if (kind == ActivationKind::kTanh) return x.tanh();
  if (kind == ActivationKind::kRelu) return x.relu();
  if (kind == ActivationKind::kSilu) return at::silu(x);
  return at::gelu(x, kind == ActivationKind::kGeluTanh ? "tanh" : "none");
}

}  // namespace

Tensor embed(const Tensor& ids, Parameter& token_embedding, Parameter* position_embedding,
             const Dropout& dropout, const VarlenLayout& layout) {
  const auto lookup = [](Parameter& embedding, const Tensor& row_indices) {
    return (embedding.has_master() ? get_master_with_grad(embedding) : embedding.compute())
        .index_select(0, row_indices)
        .to(at::kFloat);
  };
  Tensor x = lookup(token_embedding, ids);
  if (position_embedding != nullptr) x = x + lookup(*position_embedding, layout.positions);
  return apply_dropout(x, dropout, layout);
}

Tensor linear(const Tensor& x, Parameter& weight, Parameter* bias) {
  return at::linear(x, get_compute_with_grad(weight),
                    bias != nullptr ? get_compute_with_grad(*bias) : Tensor());
}

Tensor activate(const Tensor& x, Parameter* bias, const ActivationSpec& spec,
                const VarlenLayout& layout) {
  const Tensors chunks = add_bias(x, bias).chunk(spec.gated ? 2 : 1, /*dim=*/1);
  const Tensor y = apply_activation(spec.kind, chunks[0]);
  return apply_dropout(spec.gated ? y * chunks[1] : y, spec.dropout, layout).to(x.scalar_type());
}

NormResult add_norm(const Tensor& residual, const SublayerOutput& sublayer_output,
                    const NormSpec& norm, const VarlenLayout& layout) {
  Tensor sum = residual;
  if (sublayer_output.value.defined()) {
    sum = sum + apply_dropout(add_bias(sublayer_output.value, sublayer_output.bias),
                              sublayer_output.dropout, layout);
  }
  const Tensor x = norm.subtract_mean ? sum - sum.mean(-1, /*keepdim=*/true) : sum;
  const Tensor normalized = norm.use_l2_norm
                                ? x / (x.norm(2, -1, /*keepdim=*/true) + norm.eps)
                                : x * (x.square().mean(-1, /*keepdim=*/true) + norm.eps).rsqrt();
  const Tensor out = add_bias(normalized * get_master_with_grad(*norm.weight), norm.bias);
  return {norm.is_post_norm ? out : sum, out.to(norm.weight->compute().scalar_type())};
}

Tensor apply_rope(const Tensor& qkv, int64_t head_count, const Rope& rope, int64_t part_count,
                  const HeadNorm& norm) {
  const int64_t rotary_dim = rope.cos_sin.size(2),
                rotated_head_count = rope.count_rotated_parts(part_count) * head_count;
  const Tensor all = qkv.unflatten(1, {part_count * head_count, -1});
  Tensor qk = all.slice(1, 0, rotated_head_count).to(at::kFloat);
  if (norm.weight.defined()) {
    qk = qk * (qk.square().mean(-1, /*keepdim=*/true) + norm.eps).rsqrt() * norm.weight;
  }
  const Tensor x = qk.slice(2, 0, rotary_dim);
  const Tensor partners =
      rope.is_neox_style ? x.roll(rotary_dim / 2, 2) : x.unflatten(2, {-1, 2}).flip(3).flatten(2);
  const Tensor rotated = x * rope.cos_sin.slice(1, 0, 1) + partners * rope.cos_sin.slice(1, 1);
  const Tensor new_qk = at::cat({rotated, qk.slice(2, rotary_dim)}, 2).to(qkv.scalar_type());
  return at::cat({new_qk, all.slice(1, rotated_head_count)}, 1).flatten(1);
}

Tensor compute_additive_mask(const AttentionSpec& spec, const VarlenLayout& layout,
                             const kernels::Segment& segment) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  const int64_t query_length = segment.query_length, key_length = segment.key_length;
  Tensor additive_mask = layout.positions.new_zeros({1, query_length, key_length}, at::kFloat);
  if (spec.causal) additive_mask.fill_(kMasked).triu_(key_length - query_length + 1);
  if (spec.local_mask.grid_size > 0) {
    const Tensor cells = make_indices(key_length, additive_mask) - segment.prefix_length;
    additive_mask.masked_fill_(
        compute_local_mask(cells.slice(0, key_length - query_length), cells, spec.local_mask),
        kMasked);
  }
  if (spec.bias.embedding == nullptr) return additive_mask;
  // Each query reads a window of the relative distances, which starts one index before the previous
  // query's.
  const Tensor buckets = spec.bias.buckets.narrow(0, layout.max_key_length - key_length,
                                                  query_length + key_length - 1);
  const Tensor by_distance =
      get_master_with_grad(*spec.bias.embedding).index_select(0, buckets).t();
  return additive_mask + by_distance.contiguous().unfold(1, key_length, 1).flip(1);
}

Tensor attention(const runtime::Heads& heads, const AttentionSpec& spec, const VarlenLayout& layout,
                 const Tensor& masks) {
  Tensor streams;  // [heads, tokens]
  if (layout.has_dropout(spec.dropout)) {
    streams = stream_bits(compute_token_streams(spec.dropout, layout),
                          make_indices(spec.head_count, heads.q).unsqueeze(1));
  }
  Tensors outputs;
  for (const kernels::Segment& segment : layout.segments) {
    const auto [query_begin, query_length, key_begin, key_length, prefix_length] = segment;
    const auto slice_heads = [](const Tensor& x, int64_t begin, int64_t count) {
      return x.narrow(0, begin, count).transpose(0, 1).to(at::kFloat);  // [heads, count, size]
    };
    const Tensor scores = slice_heads(heads.q, query_begin, query_length)
                              .matmul(slice_heads(heads.k, key_begin, key_length).mT()) *
                          spec.scale;
    Tensor weights = (scores + compute_additive_mask(spec, layout, segment)).softmax(-1);
    if (masks.defined()) {
      weights = weights * masks.narrow(1, query_begin, query_length).narrow(2, 0, key_length) /
                (1 - spec.dropout.rate);
    } else if (streams.defined()) {
      weights = apply_dropout(weights, streams.narrow(1, query_begin, query_length),
                              layout.make_kernel_dropout(spec.dropout));
    }
    outputs.push_back(weights.matmul(slice_heads(heads.v, key_begin, key_length)).transpose(0, 1));
  }
  return at::cat(outputs).flatten(1).to(heads.q.scalar_type());
}

Loss linear_cross_entropy(const Tensor& x, const Head& head, const Targets& targets, double scale) {
  // In float32, ATen's sum over the vocabulary would change the third significant digit of GPT-2's
  // gradients.
  const Tensor logits =
      (head.weight->is_tensor_parallel() ? ops::compute_logits(x, head)
                                         : reference::linear(x, *head.weight, head.bias))
          .to(at::kDouble);
  const Tensor log_sum_exp = logits.logsumexp(1), max_logit = std::get<0>(logits.max(1));
  const Tensor loss_mask = targets.ids != kernels::kIgnoredTarget;
  const Tensor classes = targets.ids.clamp_min(0).to(at::kLong).unsqueeze(1);
  const Tensor losses = (log_sum_exp - logits.gather(1, classes).squeeze(1)) * loss_mask;
  const Tensor z =
      (log_sum_exp - (head.z_loss.backprop_through_max ? max_logit : max_logit.detach())) *
      loss_mask;
  const Tensor scaled_loss =
      ((losses + z.square() * head.z_loss.weight).sum() * scale).to(at::kFloat);
  return {losses.detach().to(at::kFloat), z.detach().to(at::kFloat),
          targets.weight.defined() ? scaled_loss * targets.weight : scaled_loss, logits.size(1)};
}

Tensor sum_squares(const Tensor& values) {
  // In chunks, since the conversion to float64 makes a copy.
  Tensor sum = values.new_zeros({}, at::kDouble);
  for (const Tensor& part : values.split(1 << 20)) sum += part.to(at::kDouble).square().sum();
  return sum;
}

void adamw(const AdamWState& state, const AdamWStep& step) {
  const Tensor& gradient = state.gradient.mul_(step.gradient_scale);
  state.first_moment.lerp_(gradient, 1 - step.beta1);
  state.second_moment.mul_(step.beta2).addcmul_(gradient, gradient, 1 - step.beta2);
  // The gradient's memory is reused for the divisor.
  const Tensor& divisor =
      gradient.copy_(state.second_moment).div_(1 - std::pow(step.beta2, step.step)).sqrt_();
  state.master.mul_(1 - step.lr * step.weight_decay)
      .addcdiv_(state.first_moment, divisor.add_(step.eps),
                -step.lr / (1 - std::pow(step.beta1, step.step)));
  state.compute.copy_(state.master);
  gradient.zero_();
}

}  // namespace tandem::ops::reference
