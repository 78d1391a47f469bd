#include <memory>

#include "tandem/ops/autograd.h"
#include "tandem/ops/pointers.h"
#include "tandem/ops/reference.h"
#include "tandem/runtime/heads.h"

namespace tandem::ops {
namespace {

// `packed` is {qkv} or {q, kv}.
runtime::Heads split_packed_heads(const Tensors& packed, int64_t head_count) {
  return packed.size() == 1 ? runtime::split_heads(packed[0], head_count)
                            : runtime::split_heads(packed[0], packed[1], head_count);
}

kernels::Heads to_kernel_heads(const Tensor& x, int64_t group_size = 1) {
  return {x.data_ptr(), x.stride(0), group_size};
}

// The number of query heads per key/value head.
int64_t get_queries_per_kv_head(const Tensors& packed) {
  return packed.size() == 1 ? 1 : 2 * packed[0].size(1) / packed[1].size(1);
}

// A kernel's descriptor, and the tensors that it points to.
struct AttentionCall {
  Tensors packed;
  AttentionSpec spec;
  VarlenLayout layout;
  Tensor out, saved_statistics, bias;
  kernels::Attention op;
};

// Runs the device's fused kernel. Returns an undefined tensor if none supports the case.
Tensor attend_fused(const Tensors& packed, const AttentionSpec& spec, const VarlenLayout& layout) {
  const auto call = std::make_shared<AttentionCall>(AttentionCall{packed, spec, layout});
  Parameter* bias_embedding = spec.bias.embedding;
  if (bias_embedding != nullptr) {
    // The kernels add it before they scale the scores.
    call->bias = bias_embedding->master()
                     .index_select(0, spec.bias.buckets)
                     .t()
                     .contiguous()
                     .div(spec.scale);
  }
  const auto [q, k, v] = split_packed_heads(packed, spec.head_count);
  kernels::Attention& op = call->op;
  op = {.type = to_kernel_type(q),
        .head_count = spec.head_count,
        .head_size = q.size(2),
        .segments = call->layout.segments,
        .causal = spec.causal,
        .scale = static_cast<float>(spec.scale),
        .dropout = layout.make_kernel_dropout(spec.dropout),
        .q = to_kernel_heads(q),
        .k = to_kernel_heads(k, get_queries_per_kv_head(packed)),
        .v = to_kernel_heads(v, get_queries_per_kv_head(packed)),
        .bias = get_float_pointer(call->bias),
        .max_relative_distance = layout.max_key_length - 1,
        .local_mask = spec.local_mask,
        .sequences = layout.get_sequences(k.size(0)),
        .has_backward = at::GradMode::is_enabled()};
  kernels::Backend* fused = select_backend(q.device(), op);
  if (fused == nullptr) return {};

  call->out = q.new_empty({layout.get_token_count(), spec.head_count * op.head_size});
  call->saved_statistics = q.new_empty({fused->get_attention_saved_size(op)}, at::kFloat);
  op.out = to_kernel_heads(call->out);
  op.saved_statistics = get_float_pointer(call->saved_statistics);
  fused->attention(op);

  return make_autograd_node(
      packed, {call->out}, {bias_embedding}, [fused, call, bias_embedding](const Tensors& d_out) {
        Tensors d_packed;
        const int64_t group_size =
            fused->sums_grouped_gradients() ? 1 : get_queries_per_kv_head(call->packed);
        for (const Tensor& x : call->packed) {
          d_packed.push_back(
              x.new_empty({x.size(0), x.size(1) * (d_packed.empty() ? 1 : group_size)}));
        }
        const runtime::Heads d = split_packed_heads(d_packed, call->op.head_count);
        const Tensor d_bias =
            bias_embedding != nullptr ? call->bias.new_zeros(call->bias.sizes()) : Tensor();
        call->op.d_bias = get_float_pointer(d_bias);
        fused->attention_backward(call->op, to_kernel_heads(d_out[0]), to_kernel_heads(d.q),
                                  to_kernel_heads(d.k), to_kernel_heads(d.v));
        if (bias_embedding != nullptr) {
          bias_embedding->gradient().index_add_(0, call->spec.bias.buckets,
                                                d_bias.t().div(call->spec.scale));
        }
        if (group_size > 1) {
          const Tensors parts =
              d_packed[1].unflatten(1, {-1, group_size, call->op.head_size}).unbind(2);
          Tensor sum = parts[0].add(parts[1]);
          for (int64_t i = 2; i < group_size; ++i) sum.add_(parts[i]);
          d_packed[1] = sum.flatten(1);
        }
        return d_packed;
      })[0];
}

// Stores the new keys and values at the end of each segment's range in `cache`.
void extend_cache(const Tensor& cache, const Tensor& kv, const VarlenLayout& layout) {
  const Tensor counts = layout.cu_seqlens_q.diff();
  const Tensor starts =
      layout.cu_seqlens_k.slice(0, 0, -1).repeat_interleave(counts, 0, kv.size(0));
  cache.index_copy_(0, starts.add(layout.positions).to(at::kLong), kv);
}

Tensor attend(const Tensors& packed, const AttentionSpec& spec, const VarlenLayout& layout) {
  const Tensor out = attend_fused(packed, spec, layout);
  return out.defined() ? out
                       : reference::attention(
                             runtime::repeat_kv_heads(split_packed_heads(packed, spec.head_count)),
                             spec, layout);
}

Tensor attend_to_self(Tensors packed, const AttentionSpec& spec, const VarlenLayout& layout,
                      const Tensor& cache) {
  if (cache.defined() || layout.key_token_indices.defined()) {
    TORCH_CHECK(!at::GradMode::is_enabled(), "attention to cached or shared keys has no gradient");
    if (packed.size() == 1)
      packed = packed[0].tensor_split(at::IntArrayRef{packed[0].size(1) / 3}, 1);
    if (cache.defined()) extend_cache(cache, packed[1], layout);
    packed[1] = cache.defined() ? cache : packed[1].index_select(0, layout.key_token_indices);
  }
  return attend(packed, spec, layout);
}

}  // namespace

Tensor self_attention(const Tensor& qkv, const AttentionSpec& spec, const VarlenLayout& layout,
                      const Tensor& cache) {
  return attend_to_self({qkv.contiguous()}, spec, layout, cache);
}

Tensor grouped_attention(const Tensor& q, const Tensor& kv, const AttentionSpec& spec,
                         const VarlenLayout& layout, const Tensor& cache) {
  return attend_to_self({q.contiguous(), kv.contiguous()}, spec, layout, cache);
}

Tensor cross_attention(const Tensor& q, const Tensor& kv, const AttentionSpec& spec,
                       const VarlenLayout& layout) {
  return attend({q.contiguous(), kv.contiguous()}, spec, layout);
}

}  // namespace tandem::ops
