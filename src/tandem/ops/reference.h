// The reference implementation of each op in ops.h, in ATen. They run on any device and in any
// dtype, and are the oracle for the fused kernels.
#pragma once

#include "tandem/ops/ops.h"
#include "tandem/runtime/heads.h"

namespace tandem::ops::reference {

Tensor embed(const Tensor& ids, Parameter& token_embedding, Parameter* position_embedding,
             const Dropout& dropout, const VarlenLayout& layout);
Tensor linear(const Tensor& x, Parameter& weight, Parameter* bias);
Tensor activate(const Tensor& x, Parameter* bias, const ActivationSpec& spec,
                const VarlenLayout& layout);
NormResult add_norm(const Tensor& residual, const SublayerOutput& sublayer_output,
                    const NormSpec& norm, const VarlenLayout& layout);
Tensor apply_rope(const Tensor& qkv, int64_t head_count, const Rope& rope, int64_t part_count = 3,
                  const HeadNorm& norm = {});
// The term added to a segment's scaled scores: the bias, and minus infinity for masked keys. It is
// [heads or 1, queries, keys].
Tensor compute_additive_mask(const AttentionSpec& spec, const VarlenLayout& layout,
                             const kernels::Segment& segment);
// The optional `masks`, [heads, tokens, max key length], replace the masks of kernels::Dropout.
Tensor attention(const runtime::Heads& heads, const AttentionSpec& spec, const VarlenLayout& layout,
                 const Tensor& masks = {});
Loss linear_cross_entropy(const Tensor& x, const Head& head, const Targets& targets, double scale);
Tensor sum_squares(const Tensor& values);
void adamw(const AdamWState& state, const AdamWStep& step);

}  // namespace tandem::ops::reference
