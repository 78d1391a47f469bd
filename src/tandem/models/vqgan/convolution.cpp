#include "tandem/models/vqgan/convolution.h"

#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/conv2d.h>
#include <ATen/ops/group_norm.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/upsample_nearest2d.h>

#include <cmath>

#include "tandem/ops/autograd.h"

namespace tandem::models::vqgan {
namespace {

using ops::get_compute_with_grad;
using ops::ParameterScope;

Layer make_strided_convolution(const ParameterScope& scope, int64_t in_channels,
                               int64_t out_channels, int64_t kernel_size, int64_t stride,
                               int64_t padding) {
  ops::Parameter* weight =
      scope.declare("weight", {.shape = {out_channels, in_channels, kernel_size, kernel_size},
                               .init_std = 1 / std::sqrt(3 * in_channels) / kernel_size,
                               .decay = true});
  ops::Parameter* bias = scope.declare("bias", {.shape = {out_channels}});
  return [=](const Tensor& x) {
    return at::conv2d(x, get_compute_with_grad(*weight), get_compute_with_grad(*bias), stride,
                      padding);
  };
}

Layer make_group_norm(const ParameterScope& scope, int64_t channels) {
  ops::Parameter* weight = scope.declare("weight", {.shape = {channels}, .init_mean = 1});
  ops::Parameter* bias = scope.declare("bias", {.shape = {channels}});
  return [=](const Tensor& x) {
    return at::group_norm(x, 32, get_compute_with_grad(*weight), get_compute_with_grad(*bias),
                          1e-6);
  };
}

}  // namespace

Layer make_sequential(std::vector<Layer> layers) {
  return [layers = std::move(layers)](Tensor x) {
    for (const Layer& layer : layers) x = layer(x);
    return x;
  };
}

Layer make_convolution(const ParameterScope& scope, int64_t in_channels, int64_t out_channels,
                       int64_t kernel_size) {
  return make_strided_convolution(scope, in_channels, out_channels, kernel_size, 1,
                                  kernel_size / 2);
}

Layer make_downsample(const ParameterScope& scope, int64_t channels) {
  return make_sequential({[](const Tensor& x) { return at::constant_pad_nd(x, {0, 1, 0, 1}); },
                          make_strided_convolution(scope / "conv", channels, channels, 3, 2, 0)});
}

Layer make_upsample(const ParameterScope& scope, int64_t channels) {
  return make_sequential(
      {[](const Tensor& x) { return at::upsample_nearest2d(x, {2 * x.size(2), 2 * x.size(3)}); },
       make_convolution(scope / "conv", channels, channels, 3)});
}

Layer make_norm_swish(const ParameterScope& scope, int64_t channels) {
  return make_sequential(
      {make_group_norm(scope, channels), [](const Tensor& x) { return at::silu(x); }});
}

Layer make_residual_block(const ParameterScope& scope, int64_t in_channels, int64_t out_channels) {
  const Layer main_path =
      make_sequential({make_norm_swish(scope / "norm1", in_channels),
                       make_convolution(scope / "conv1", in_channels, out_channels, 3),
                       make_norm_swish(scope / "norm2", out_channels),
                       make_convolution(scope / "conv2", out_channels, out_channels, 3)});
  const Layer shortcut =
      in_channels == out_channels
          ? make_sequential({})
          : make_convolution(scope / "nin_shortcut", in_channels, out_channels, 1);
  return [=](const Tensor& x) { return shortcut(x).add(main_path(x)); };
}

Layer make_attention_block(const ParameterScope& scope, int64_t channels) {
  const auto make_projection = [&](const char* name) {
    return make_convolution(scope / name, channels, channels, 1);
  };
  const Layer input_norm = make_group_norm(scope / "norm", channels);
  const Layer q = make_projection("q"), k = make_projection("k"), v = make_projection("v"),
              output_projection = make_projection("proj_out");
  return [=](const Tensor& x) {
    const Tensor normed = input_norm(x);
    const auto project_to_tokens = [&](const Layer& layer) {
      return layer(normed).flatten(2).mT().unsqueeze(1);
    };
    const Tensor attended = at::scaled_dot_product_attention(
        project_to_tokens(q), project_to_tokens(k), project_to_tokens(v));
    return x.add(output_projection(attended.squeeze(1).mT().reshape(x.sizes())));
  };
}

}  // namespace tandem::models::vqgan
