// The ops of ops.h on this rank's shard of the weights, without collectives.
#pragma once

#include "tandem/ops/ops.h"

namespace tandem::ops::local {

Tensor embed(const Tensor& ids, Parameter& token_embedding, Parameter* position_embedding,
             const Dropout& dropout, const VarlenLayout& layout);
Tensor linear(const Tensor& x, Parameter& weight, Parameter* bias);
// Includes the LoRA adapters. Returns an empty list if a weight is sharded, or the device's GEMMs
// cannot accumulate.
std::vector<Tensor> try_fused_projections(const Tensor& x,
                                          const std::vector<Projection>& projections);
// Has no gradient. `out` is float32, with one column per row of the weight, optionally including
// its padding rows.
void linear_fp32_output(const Tensor& x, const Head& head, const Tensor& out);

}  // namespace tandem::ops::local
