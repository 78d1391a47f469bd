// The layers of taming-transformers' autoencoder, with its parameter names. Activations are
// [images, channels, height, width].
#pragma once

#include <functional>

#include "tandem/ops/parameter.h"

namespace tandem::models::vqgan {

using at::Tensor;
using Layer = std::function<Tensor(const Tensor&)>;

Layer make_sequential(std::vector<Layer> layers);

// Preserves the height and width.
Layer make_convolution(const ops::ParameterScope& scope, int64_t in_channels, int64_t out_channels,
                       int64_t kernel_size);
Layer make_downsample(const ops::ParameterScope& scope, int64_t channels);
Layer make_upsample(const ops::ParameterScope& scope, int64_t channels);

// GroupNorm with 32 groups, followed by swish.
Layer make_norm_swish(const ops::ParameterScope& scope, int64_t channels);

Layer make_residual_block(const ops::ParameterScope& scope, int64_t in_channels,
                          int64_t out_channels);
// Single-head attention over all spatial positions.
Layer make_attention_block(const ops::ParameterScope& scope, int64_t channels);

}  // namespace tandem::models::vqgan
