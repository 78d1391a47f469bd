// Dispatch and autograd for the fused per-token ops.
#include "tandem/ops/autograd.h"
#include "tandem/ops/ops.h"
#include "tandem/ops/parallel/local.h"
#include "tandem/ops/pointers.h"
#include "tandem/ops/reference.h"

namespace tandem::ops {
namespace {

// A norm's weight or bias in the kernels' format, with one value per channel. A scalar parameter is
// broadcast.
struct PerChannelParameter {
  PerChannelParameter(Parameter* parameter, int64_t width)
      : parameter(parameter), is_scalar(parameter != nullptr && parameter->size() != width) {
    if (parameter != nullptr) values = parameter->master();
    if (is_scalar) values = values.expand({width}).contiguous();
  }

  Tensor get_gradient_buffer() const {
    if (parameter == nullptr) return {};
    return is_scalar ? values.new_zeros(values.sizes()) : parameter->gradient();
  }
  void reduce_gradient(const Tensor& sums) const {
    if (is_scalar) parameter->gradient().add_(sums.sum());
  }

  Parameter* parameter;
  bool is_scalar;
  Tensor values;
};

}  // namespace

Tensor local::embed(const Tensor& ids, Parameter& token_embedding, Parameter* position_embedding,
                    const Dropout& dropout, const VarlenLayout& layout) {
  const Tensor& weights =
      token_embedding.has_master() ? token_embedding.master() : token_embedding.compute();
  const kernels::Embedding op{to_kernel_type(weights),
                              ids.size(0),
                              weights.size(1),
                              ids.data_ptr<int32_t>(),
                              layout.positions.data_ptr<int32_t>(),
                              layout.make_kernel_dropout(dropout)};
  kernels::Backend* fused = select_backend(weights.device(), op);
  if (fused == nullptr)
    return reference::embed(ids, token_embedding, position_embedding, dropout, layout);

  const Tensor out = weights.new_empty({op.token_count, op.width}, at::kFloat);
  fused->embedding(op, get_pointer(weights), get_master_pointer(position_embedding),
                   get_float_pointer(out));
  // `arrays` keeps alive what `op` points to.
  return make_autograd_node(
      {}, {out}, {&token_embedding, position_embedding},
      [=, &token_embedding,
       arrays = Tensors{ids, layout.positions, layout.token_keys}](const Tensors& d) {
        fused->embedding_backward(op, get_float_pointer(d[0]),
                                  get_gradient_pointer(&token_embedding),
                                  get_gradient_pointer(position_embedding));
        return Tensors{};
      })[0];
}

Tensor activate(const Tensor& x, Parameter* bias, const ActivationSpec& spec,
                const VarlenLayout& layout) {
  if (spec.kind == ActivationKind::kIdentity && !spec.gated && bias == nullptr &&
      !layout.has_dropout(spec.dropout)) {
    return x;
  }
  const Tensor input = x.contiguous();
  const kernels::Activation op{to_kernel_type(x),
                               x.size(0),
                               x.size(1) / (spec.gated ? 2 : 1),
                               spec.kind,
                               get_pointer(input),
                               get_master_pointer(bias),
                               spec.gated,
                               layout.make_kernel_dropout(spec.dropout)};
  kernels::Backend* fused = select_backend(x.device(), op);
  if (fused == nullptr) return reference::activate(x, bias, spec, layout);

  const Tensor out = x.new_empty({op.token_count, op.width});
  fused->activation(op, get_pointer(out));
  // `keys` keeps alive what `op` points to.
  return make_autograd_node({input}, {out}, {bias},
                            [=, keys = layout.token_keys](const Tensors& d) {
                              const Tensor d_x = input.new_empty(input.sizes());
                              fused->activation_backward(op, get_pointer(d[0]), get_pointer(d_x),
                                                         get_gradient_pointer(bias));
                              return Tensors{d_x};
                            })[0];
}

NormResult add_norm(const Tensor& residual, const SublayerOutput& sublayer_output,
                    const NormSpec& norm, const VarlenLayout& layout) {
  const Tensor& like = norm.weight->compute();
  const int64_t width = residual.size(1);
  const PerChannelParameter weight(norm.weight, width), bias(norm.bias, width);
  const kernels::Norm op{to_kernel_type(like),
                         residual.size(0),
                         width,
                         norm.subtract_mean,
                         static_cast<float>(norm.eps),
                         get_float_pointer(weight.values),
                         layout.make_kernel_dropout(sublayer_output.dropout),
                         norm.use_l2_norm,
                         norm.is_post_norm};
  kernels::Backend* fused = select_backend(like.device(), op);
  if (fused == nullptr) return reference::add_norm(residual, sublayer_output, norm, layout);

  const bool has_sublayer_output = sublayer_output.value.defined();
  const Tensor input = residual.contiguous();
  const Tensor value = has_sublayer_output ? sublayer_output.value.contiguous() : Tensor();
  Parameter* sublayer_bias = has_sublayer_output ? sublayer_output.bias : nullptr;
  const Tensor sum = has_sublayer_output ? input.new_empty(input.sizes()) : input;
  const Tensor out = like.new_empty(input.sizes());
  const Tensor fp32_out = norm.is_post_norm ? input.new_empty(input.sizes()) : Tensor();
  const Tensor mean = input.new_empty({op.token_count}), rstd = input.new_empty({op.token_count});
  fused->norm(op, {get_float_pointer(input), get_pointer(value), get_master_pointer(sublayer_bias),
                   get_float_pointer(bias.values), get_float_pointer(sum), get_pointer(out),
                   get_float_pointer(mean), get_float_pointer(rstd), get_float_pointer(fp32_out)});

  // `keys` keeps alive what `op` points to.
  const auto backward = [=, keys = layout.token_keys](const Tensors& d) {
    const Tensor d_out = d[1].defined() ? d[1] : like.new_zeros(sum.sizes());
    const Tensor d_residual = sum.new_empty(sum.sizes());
    const Tensor d_sublayer_output = has_sublayer_output ? like.new_empty(sum.sizes()) : Tensor();
    const Tensor d_weight = weight.get_gradient_buffer(), d_bias = bias.get_gradient_buffer();
    fused->norm_backward(
        op,
        {get_pointer(d_out), op.fp32_output ? nullptr : get_float_pointer(d[0]),
         get_float_pointer(sum), get_float_pointer(mean), get_float_pointer(rstd),
         get_float_pointer(d_residual), get_pointer(d_sublayer_output), get_float_pointer(d_weight),
         get_float_pointer(d_bias), get_gradient_pointer(sublayer_bias),
         op.fp32_output ? get_float_pointer(d[0]) : nullptr});
    weight.reduce_gradient(d_weight);
    bias.reduce_gradient(d_bias);
    return Tensors{d_residual, d_sublayer_output};
  };
  const Tensors results =
      make_autograd_node({input, value}, {norm.is_post_norm ? fp32_out : sum, out},
                         {norm.weight, norm.bias, sublayer_bias}, backward);
  return {results[0], results[1]};
}

}  // namespace tandem::ops
