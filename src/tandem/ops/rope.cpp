#include <ATen/ops/arange.h>
#include <ATen/ops/pow.h>
#include <ATen/ops/stack.h>

#include "tandem/ops/autograd.h"
#include "tandem/ops/pointers.h"
#include "tandem/ops/reference.h"

namespace tandem::ops {
namespace {

// In float32, the angle at position 8,191 would be off by 5e-4.
Tensor compute_angles(const VarlenLayout& layout, int64_t rotary_dim, double base) {
  const Tensor positions = layout.positions.to(at::kDouble);
  return positions.outer(
      at::pow(base, at::arange(0, rotary_dim, 2, positions.options()).div(-rotary_dim)));
}

}  // namespace

Rope::Rope(const VarlenLayout& layout, int64_t rotary_dim, bool is_neox_style, double base)
    : Rope(compute_angles(layout, rotary_dim, base), is_neox_style) {}

Rope::Rope(const Tensor& angles, bool is_neox_style) : is_neox_style(is_neox_style) {
  const Tensor cos = angles.cos().to(at::kFloat), sin = angles.sin().to(at::kFloat);
  const auto pair_channels = [is_neox_style](const Tensor& first, const Tensor& second) {
    return at::stack({first, second}, is_neox_style ? 1 : 2).flatten(1);
  };
  cos_sin = at::stack({pair_channels(cos, cos), pair_channels(sin.neg(), sin)}, 1);
}

bool can_fuse_head_norm(const Tensor& x, int64_t head_size) {
  return supports(
      x.device(),
      kernels::Rope{.type = to_kernel_type(x), .head_size = head_size, .normalized_head_count = 1});
}

Tensor apply_rope(const Tensor& x, int64_t head_count, const Rope& rope, int64_t part_count,
                  const HeadNorm& norm) {
  const int64_t rotated_head_count = rope.count_rotated_parts(part_count) * head_count;
  const kernels::Rope op{.type = to_kernel_type(x),
                         .token_count = x.size(0),
                         .width = x.size(1),
                         .rotated_head_count = rotated_head_count,
                         .head_size = x.size(1) / part_count / head_count,
                         .rotary_dim = rope.cos_sin.size(2),
                         .is_neox_style = rope.is_neox_style,
                         .cos_sin = get_float_pointer(rope.cos_sin),
                         .normalized_head_count = norm.weight.defined() ? rotated_head_count : 0,
                         .norm_weight = get_float_pointer(norm.weight),
                         .eps = static_cast<float>(norm.eps)};
  kernels::Backend* fused = select_backend(x.device(), op);
  if (fused == nullptr) return reference::apply_rope(x, head_count, rope, part_count, norm);

  const Tensor input = x.contiguous(), out = x.new_empty(x.sizes());
  fused->apply_rope(op, get_pointer(input), get_pointer(out));
  // `cos_sin` keeps alive what `op` points to.
  const auto backward = [fused, op, weight = norm.weight, cos_sin = rope.cos_sin,
                         saved_input = norm.weight.defined() ? input : Tensor()](const Tensors& d) {
    const Tensor d_x = d[0].new_empty(d[0].sizes());
    const Tensor d_weight = weight.defined() ? weight.new_zeros(weight.sizes()) : Tensor();
    fused->apply_rope_backward(op, get_pointer(d[0]), get_pointer(saved_input), get_pointer(d_x),
                               get_float_pointer(d_weight));
    return Tensors{d_x, d_weight};
  };
  return make_autograd_node({x, norm.weight}, {out}, {}, backward)[0];
}

}  // namespace tandem::ops
