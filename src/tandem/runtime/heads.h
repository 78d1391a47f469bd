// Helpers shared by the attention implementations.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace tandem::runtime {

using at::Tensor;

// Views of shape [tokens, heads, head_size].
struct Heads {
  Tensor q, k, v;
};

// Splits [tokens, 3 * width]. Unlike slicing, `unbind` concatenates the gradients in one pass.
inline Heads split_heads(const Tensor& qkv, int64_t head_count) {
  const std::vector<Tensor> parts = qkv.view({qkv.size(0), 3, head_count, -1}).unbind(1);
  return {parts[0], parts[1], parts[2]};
}

// Splits `q`, [tokens, width], and `kv`, the concatenated keys and values, which may have fewer
// heads.
inline Heads split_heads(const Tensor& q, const Tensor& kv, int64_t head_count) {
  const std::vector<Tensor> parts = kv.unflatten(1, {2, -1, q.size(1) / head_count}).unbind(1);
  return {q.unflatten(1, {head_count, -1}), parts[0], parts[1]};
}

// Repeats the key and value heads, so that there is one of each per query head.
inline Heads repeat_kv_heads(const Heads& heads) {
  const int64_t group_size = heads.q.size(1) / heads.k.size(1);
  if (group_size == 1) return heads;
  return {heads.q, heads.k.repeat_interleave(group_size, 1),
          heads.v.repeat_interleave(group_size, 1)};
}

}  // namespace tandem::runtime
