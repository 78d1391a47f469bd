// The ops that models are built from. Each runs the device's fused kernel if there is one, and
// otherwise its reference implementation in reference.h. Activations are [tokens, width] in the
// parameters' compute dtype, except for the residual stream, which is float32. A null parameter is
// skipped.
//
// If a weight is sharded by tensor parallelism (see ShardSpec), the input or the output of `linear`
// contains only this rank's columns. All other inputs and outputs are replicated across ranks.
#pragma once

#include "tandem/ops/layout.h"
#include "tandem/ops/parameter.h"

namespace tandem::ops {

using kernels::ActivationKind;

// dropout(token_embedding[ids] + position_embedding[layout.positions]), in float32.
Tensor embed(const Tensor& ids, Parameter& token_embedding, Parameter* position_embedding,
             const Dropout& dropout, const VarlenLayout& layout);

// x weight' + bias, plus the outputs of the weight's LoRA adapters.
Tensor linear(const Tensor& x, Parameter& weight, Parameter* bias);

struct Projection {
  Parameter* weight;
  Parameter* bias;
};
// `linear` for several weights, all of whose results must be used. On a GPU their gradients of x
// are summed without additional passes.
std::vector<Tensor> project(const Tensor& x, const std::vector<Projection>& projections);

struct ActivationSpec {
  ActivationKind kind = ActivationKind::kIdentity;
  bool gated = false;  // f of the first half of the columns multiplies the second
  Dropout dropout;
};
// dropout(f(x + bias))
Tensor activate(const Tensor& x, Parameter* bias, const ActivationSpec& spec,
                const VarlenLayout& layout);

// dropout(value + bias), deferred so that the next norm fuses it with the residual addition.
struct SublayerOutput {
  Tensor value;
  Parameter* bias = nullptr;
  Dropout dropout;
};

// The weight and the bias are [width], or [1] for a scalar that is broadcast to every channel.
struct NormSpec {
  Parameter* weight = nullptr;
  Parameter* bias = nullptr;
  double eps = 1e-5;
  bool subtract_mean = true;  // false for RMSNorm
  bool use_l2_norm = false;   // divides by |x| + eps, and not by sqrt(mean(x^2) + eps)
  bool is_post_norm = false;  // the result replaces the residual stream
};

// `sum` is residual + sublayer output, or the residual if that output has no value. With
// `is_post_norm` it is `out` in float32.
struct NormResult {
  Tensor sum;  // the new residual stream
  Tensor out;  // norm(residual + sublayer output)
};
NormResult add_norm(const Tensor& residual, const SublayerOutput& sublayer_output,
                    const NormSpec& norm, const VarlenLayout& layout);

// RoPE: pair i of a head's first `rotary_dim` channels rotates by position * base^(-2 i /
// rotary_dim).
struct Rope {
  Rope() = default;
  // Adjacent channels form pairs, or with `is_neox_style`, channels i and i + rotary_dim / 2.
  Rope(const VarlenLayout& layout, int64_t rotary_dim, bool is_neox_style, double base);
  // From float64 [tokens, pairs].
  Rope(const Tensor& angles, bool is_neox_style);

  Tensor cos_sin;  // float32 [tokens, 2, rotary_dim]; a pair's first channel has -sin
  bool is_neox_style = false;
  bool rotates_values = false;  // also rotates v

  int64_t count_rotated_parts(int64_t part_count) const {
    return rotates_values || part_count == 1 ? part_count : part_count - 1;
  }
};
// An RMSNorm of each head, if the float32 [head_size] weight is defined.
struct HeadNorm {
  Tensor weight;
  double eps = 0;
};
// Rotates the queries and keys in x, which has `part_count` parts of `head_count` heads each: q, or
// k and v, or all three. `norm` is applied first, to the same heads.
Tensor apply_rope(const Tensor& x, int64_t head_count, const Rope& rope, int64_t part_count = 3,
                  const HeadNorm& norm = {});
// Whether `apply_rope` has a kernel that fuses a HeadNorm, for `head_size` and the dtype and device
// of x.
bool can_fuse_head_norm(const Tensor& x, int64_t head_size);

// Added to the scaled scores:
// embedding[buckets[key position - query position + max_key_length - 1], head].
struct RelativeBias {
  Parameter* embedding = nullptr;
  Tensor buckets;  // [2 * max_key_length - 1], in int32
};

struct AttentionSpec {
  int64_t head_count = 1;
  double scale = 1;
  bool causal = true;
  Dropout dropout;
  RelativeBias bias;
  kernels::LocalMask2d local_mask;  // not supported with a bias
};

// qkv is [tokens, 3 * width]. With a `cache` of [slots, 2 * width], the new keys and values are
// stored at the end of each segment's key range in it, and the queries attend to the full range.
// That case has no gradient.
Tensor self_attention(const Tensor& qkv, const AttentionSpec& spec, const VarlenLayout& layout,
                      const Tensor& cache = {});

// The same with separate queries. Several consecutive query heads may share each head of `kv`.
Tensor grouped_attention(const Tensor& q, const Tensor& kv, const AttentionSpec& spec,
                         const VarlenLayout& layout, const Tensor& cache = {});

// q is [tokens, width], and kv is [the segments' keys, 2 * width].
Tensor cross_attention(const Tensor& q, const Tensor& kv, const AttentionSpec& spec,
                       const VarlenLayout& layout);

// The logits are x weight' + bias. Both parameters have the same padding.
struct Head {
  Parameter* weight = nullptr;
  Parameter* bias = nullptr;
  kernels::ZLoss z_loss;
};

// With gradients disabled, the fused kernels here and in the loss keep the logits in float32:
// GPT-2's are near -100, where bf16 has a spacing of 0.5.
Tensor compute_logits(const Tensor& x, const Head& head);

struct Loss {
  Tensor per_target;  // the cross-entropy, in float32 and detached
  Tensor z;           // likewise
  // scale * sum(per_target + the z-loss). It must be backpropagated, since the fused kernel has
  // already added to the head's gradient. That is fastest if it is unscaled, alone or in a plain
  // sum.
  Tensor scaled_loss;
  int64_t class_count = 0;

  // Whether each target had the largest logit. False if all classes tie.
  Tensor compute_correct_mask() const;
};
// The fused kernel materializes only one chunk of the logits at a time.
Loss linear_cross_entropy(const Tensor& x, const Head& head, const Targets& targets, double scale);
// The maximum size of that chunk.
int64_t get_logit_chunk_bytes(c10::Device device);

// The sum of the squares of a flat float32 buffer, as a float64 scalar on its device.
Tensor sum_squares(const Tensor& values);

// Slices of equal size of the flat buffers.
struct AdamWState {
  Tensor master, compute, gradient, first_moment, second_moment;
};
struct AdamWStep {
  int64_t step;  // from 1
  double lr, beta1, beta2, eps, weight_decay, gradient_scale;
};
// Updates the weights and their copy from gradient * gradient_scale, and zeroes the gradient.
void adamw(const AdamWState& state, const AdamWStep& step);

}  // namespace tandem::ops
