#include <ATen/ops/stack.h>

#include <algorithm>
#include <cmath>

#include "tandem/core/integers.h"
#include "tandem/ops/autograd.h"
#include "tandem/ops/ops.h"
#include "tandem/ops/parallel/collectives.h"
#include "tandem/ops/parallel/local.h"
#include "tandem/ops/pointers.h"
#include "tandem/ops/reference.h"

namespace tandem::ops {
namespace {

// Reduces the statistics of the rows of `op` over all vocabulary shards. Returns one
// CrossEntropy::FullRowStats per row.
Tensor gather_full_row_stats(kernels::Backend& fused, kernels::CrossEntropy op,
                             const ProcessGroup& group, const Tensor& like) {
  const Tensor stats_by_rank = like.new_zeros({group.size(), 2, op.row_count}, at::kFloat);
  op.compute_gradient = false;
  op.max = get_float_pointer(stats_by_rank[group.rank()][0]);
  op.z = get_float_pointer(stats_by_rank[group.rank()][1]);
  fused.cross_entropy(op);
  const Tensor reduced_stats = all_reduce(stats_by_rank, group).to(at::kDouble);
  const auto [max, max_rank] = reduced_stats.select(1, 0).max(0);
  const Tensor z = reduced_stats.sum(1).sub(max).logsumexp(0);
  return at::stack({max, z, max_rank.eq(group.rank()).to(at::kDouble)}, 1).to(at::kFloat);
}

// The head's GEMM and the cross-entropy, over chunks of tokens.
struct ChunkedLoss {
  struct Result {
    Tensor losses, z, d_x;
  };

  // With `compute_gradient`, also adds scale * factor * the gradient to the head's gradient
  // buffers. `factor` is an optional float32 scalar on the device.
  Result run(bool compute_gradient, double scale, const Tensor& factor) const {
    Parameter& weight = *head.weight;
    // Chunks are multiples of this many rows, which also keeps their addresses aligned.
    constexpr int64_t kTileRows = 128;
    const int64_t token_count = x.size(0), stride = weight.get_padded_row_count();
    // Rank 0's shard is the longest, and all ranks must use the same chunks.
    const int64_t max_shard_rows = weight.is_tensor_parallel()
                                       ? round_up(weight.get_shard_range(0).size(), kTileRows)
                                       : stride;
    const c10::ScalarType type = compute_gradient ? x.scalar_type() : at::kFloat;
    const int64_t max_tile_count =
        std::max<int64_t>(1, get_logit_chunk_bytes(x.device()) /
                                 (kTileRows * max_shard_rows * c10::elementSize(type)));
    const int64_t chunk_size = std::min(
        token_count,
        kTileRows * compute_balanced_chunk_size(ceil_div(token_count, kTileRows), max_tile_count));

    const Tensor logits = x.new_empty({chunk_size, stride}, type);
    Result result{x.new_empty({token_count}, at::kFloat), x.new_empty({token_count}, at::kFloat),
                  compute_gradient ? x.new_empty(x.sizes()) : Tensor()};
    for (int64_t first = 0; first < token_count; first += chunk_size) {
      const Tensor x_chunk = x.slice(0, first, first + chunk_size);
      const kernels::Linear op{to_kernel_type(x),     x_chunk.size(0), x.size(1), stride,
                               /*fp32_output=*/false, weight.int8()};
      if (compute_gradient) {
        linear_backend->linear(op, get_pointer(x_chunk), get_compute_pointer(&weight),
                               get_compute_pointer(head.bias), get_pointer(logits));
      } else {
        local::linear_fp32_output(x_chunk, head, logits.slice(0, 0, op.token_count));
      }
      kernels::CrossEntropy loss{.type = runtime::to_kernel_type(type),
                                 .row_count = op.token_count,
                                 .class_count = weight.compute().size(0),
                                 .stride = stride,
                                 .logits = get_pointer(logits),
                                 .targets = targets.data_ptr<int32_t>() + first,
                                 .losses = get_float_pointer(result.losses) + first,
                                 .compute_gradient = compute_gradient,
                                 .gradient_scale = static_cast<float>(scale),
                                 .z_loss = head.z_loss,
                                 .z = get_float_pointer(result.z) + first,
                                 .d_bias = get_gradient_pointer(head.bias),
                                 .is_tensor_parallel = weight.is_tensor_parallel(),
                                 .gradient_factor = get_float_pointer(factor)};
      const Tensor full_row_stats =
          loss.is_tensor_parallel ? gather_full_row_stats(*loss_backend, loss, weight.group(), x)
                                  : Tensor();
      loss.full_row_stats =
          static_cast<const kernels::CrossEntropy::FullRowStats*>(get_pointer(full_row_stats));
      loss_backend->cross_entropy(loss);
      if (!compute_gradient) continue;
      linear_backend->linear_input_gradient(op, get_pointer(logits), get_compute_pointer(&weight),
                                            get_pointer(result.d_x[first]));
      if (weight.frozen()) continue;
      linear_backend->linear_weight_gradient(op, get_pointer(logits), get_pointer(x_chunk),
                                             get_gradient_pointer(&weight), nullptr);
    }
    return result;
  }

  kernels::Backend *linear_backend, *loss_backend;
  Head head;
  Tensor x, targets;
};

// Indices into this rank's shard of the classes, or -1 for a class of another rank.
Tensor get_local_targets(const Tensor& targets, const Parameter& weight) {
  if (!weight.is_tensor_parallel()) return targets;
  const Tensor local = targets.sub(weight.get_shard_range().begin).clamp_min_(-1);
  return local.masked_fill_(local.ge(weight.get_shard_range().size()), -1)
      .masked_fill_(targets.eq(kernels::kIgnoredTarget), kernels::kIgnoredTarget);
}

}  // namespace

// The loss is z plus the target's distance from the largest logit.
Tensor Loss::compute_correct_mask() const {
  return per_target.le(z).logical_and(z.lt(std::log(class_count) - 1e-5));
}

// Each chunk reads the weight twice and rewrites its gradient, so chunks need many rows.
int64_t get_logit_chunk_bytes(c10::Device device) {
  return int64_t{device.is_cuda() ? 2048 : 128} << 20;
}

Loss linear_cross_entropy(const Tensor& x, const Head& head, const Targets& targets, double scale) {
  Parameter& weight = *head.weight;
  const bool training = at::GradMode::is_enabled();
  kernels::Backend* linear_backend = select_backend(
      x.device(),
      kernels::Linear{to_kernel_type(x), x.size(0), x.size(1), weight.get_padded_row_count()});
  if (linear_backend == nullptr) return reference::linear_cross_entropy(x, head, targets, scale);
  kernels::Backend* loss_backend = select_backend(
      x.device(),
      kernels::CrossEntropy{.type = training ? to_kernel_type(x) : kernels::Type::kFloat32,
                            .class_count = weight.compute().size(0),
                            .z_loss = head.z_loss});
  if (loss_backend == nullptr) return reference::linear_cross_entropy(x, head, targets, scale);

  const ProcessGroup group = weight.is_tensor_parallel() ? weight.group() : ProcessGroup();
  const Tensor input = copy_to_tensor_parallel_region(x, group).contiguous();
  const ChunkedLoss loss{linear_backend, loss_backend, head, input.detach(),
                         get_local_targets(targets.ids, weight)};
  // Recomputing the logits in the backward pass would cost 8% of GPT-2's step. So the gradient is
  // computed now, assuming an incoming gradient of 1, and is replaced if the incoming gradient
  // differs.
  const auto [losses, z, d_x] = loss.run(training, scale, targets.weight);
  const auto backward = [loss, scale, d_x, factor = targets.weight](const Tensors& d) {
    if (is_unit_gradient(d[0])) return Tensors{d_x};
    loss.run(/*compute_gradient=*/true, -scale, factor);
    return Tensors{
        loss.run(/*compute_gradient=*/true, scale, factor.defined() ? d[0].mul(factor) : d[0]).d_x};
  };
  const Tensor reduced_losses = all_reduce(losses, group);
  const Tensor scaled_loss = reduced_losses.addcmul(z, z, head.z_loss.weight).sum().mul_(scale);
  if (targets.weight.defined()) scaled_loss.mul_(targets.weight);
  return {reduced_losses, z,
          make_autograd_node({input}, {scaled_loss}, {&weight, head.bias}, backward)[0],
          weight.spec().shape[0]};
}

}  // namespace tandem::ops
