// The ops that support tensor parallelism: the collectives around each rank's local computation.
#include <ATen/core/grad_mode.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>

#include "tandem/ops/parallel/collectives.h"
#include "tandem/ops/parallel/local.h"

namespace tandem::ops {

namespace {

Tensor run_parallel_linear(const Tensor& x, Parameter& weight, Parameter* bias) {
  if (!weight.is_tensor_parallel()) return local::linear(x, weight, bias);
  if (weight.spec().shard_spec.axis == ShardSpec::kRows) {
    return local::linear(copy_to_tensor_parallel_region(x, weight.group()), weight, bias);
  }
  TORCH_CHECK(bias == nullptr, "a row-parallel linear layer must defer its bias to the next op");
  return reduce_from_tensor_parallel_region(local::linear(x, weight, nullptr), weight.group());
}

Tensor compose_linear(const Tensor& x, Parameter& weight, Parameter* bias) {
  Tensor y = run_parallel_linear(x, weight, bias);
  if (weight.adapters.empty()) return y;
  std::vector<Tensor> deltas;
  deltas.reserve(weight.adapters.size());
  for (const auto& [down, up, scale] : weight.adapters) {
    deltas.push_back(
        down == nullptr
            ? y.new_zeros({y.size(0), y.size(1) / weight.spec().fused_count})
            : run_parallel_linear(run_parallel_linear(x, *down, nullptr).mul(scale), *up, nullptr));
  }
  return y.add(deltas.size() == 1 ? deltas[0] : at::cat(deltas, 1));
}

}  // namespace

Tensor linear(const Tensor& x, Parameter& weight, Parameter* bias) {
  return weight.adapters.empty() ? run_parallel_linear(x, weight, bias)
                                 : project(x, {{&weight, bias}})[0];
}

std::vector<Tensor> project(const Tensor& x, const std::vector<Projection>& projections) {
  std::vector<Tensor> outputs = local::try_fused_projections(x, projections);
  if (!outputs.empty()) return outputs;
  for (const auto& [weight, bias] : projections)
    outputs.push_back(compose_linear(x, *weight, bias));
  return outputs;
}

Tensor embed(const Tensor& ids, Parameter& token_embedding, Parameter* position_embedding,
             const Dropout& dropout, const VarlenLayout& layout) {
  if (!token_embedding.is_tensor_parallel())
    return local::embed(ids, token_embedding, position_embedding, dropout, layout);
  const Tensor local_ids = ids.sub(token_embedding.get_shard_range().begin);
  const Tensor clamped_ids = local_ids.clamp(0, token_embedding.get_shard_range().size() - 1);
  const Tensor local_output = local::embed(clamped_ids, token_embedding, nullptr, {}, layout)
                                  .mul(clamped_ids.eq(local_ids).unsqueeze(1));
  Tensor x = reduce_from_tensor_parallel_region(local_output, token_embedding.group());
  if (position_embedding != nullptr)
    x = x.add(local::embed(layout.positions, *position_embedding, nullptr, {}, layout));
  return activate(x, nullptr, {.dropout = dropout}, layout);
}

Tensor compute_logits(const Tensor& x, const Head& head) {
  const bool fp32_output = !at::GradMode::is_enabled();
  Tensor local_output = fp32_output ? x.new_empty({x.size(0), head.weight->shape()[0]}, at::kFloat)
                                    : linear(x, *head.weight, head.bias);
  if (fp32_output) local::linear_fp32_output(x.contiguous(), head, local_output);
  if (!head.weight->is_tensor_parallel()) return local_output;
  const auto [begin, end] = head.weight->get_shard_range();
  return reduce_from_tensor_parallel_region(
      at::constant_pad_nd(local_output, {begin, head.weight->spec().shape[0] - end}),
      head.weight->group());
}

}  // namespace tandem::ops
