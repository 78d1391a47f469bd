#include "tandem/models/vqgan/vqgan.h"

#include <ATen/ops/stack.h>

#include <algorithm>

#include "tandem/models/image_model.h"
#include "tandem/models/vqgan/convolution.h"
#include "tandem/ops/autograd.h"

namespace tandem::models::vqgan {
namespace {

// taming's `ddconfig`.
struct AutoencoderConfig {
  explicit AutoencoderConfig(const Config& c)
      : resolution(c.size("resolution", 256)),
        base_channels(c.size("ch", 128)),
        block_count(c.get_layer_count("num_res_blocks", 2)),
        latent_channels(c.size("z_channels", 256)),
        channel_multipliers(c.get_sizes("ch_mult", {1, 1, 2, 4})),
        attention_resolutions(c.get_sizes("attn_resolutions", {32})) {
    if (base_channels % 32 != 0) c.throw_config_error("ch", "it must be a multiple of 32");
    if (channel_multipliers.empty() || channel_multipliers.size() > 8 ||
        std::ranges::max(channel_multipliers) > 64) {
      c.throw_config_error("ch_mult", "it must contain 1 to 8 integers of at most 64");
    }
    if (resolution > 2048 || resolution % (1 << (get_level_count() - 1)) != 0) {
      c.throw_config_error("resolution",
                           "it must halve at each level after the first, and be at most 2,048");
    }
  }

  int64_t get_level_count() const { return std::ssize(channel_multipliers); }
  int64_t get_channel_count(int64_t level) const {
    return base_channels * channel_multipliers[level];
  }

  void add_blocks(const ParameterScope& scope, int64_t level, int64_t count, int64_t& channels,
                  std::vector<Layer>& layers) const {
    for (int64_t block = 0; block < count; ++block) {
      const std::string name = std::to_string(block);
      layers.push_back(
          make_residual_block(scope / "block" / name, channels, get_channel_count(level)));
      channels = get_channel_count(level);
      if (!std::ranges::contains(attention_resolutions, resolution >> level)) continue;
      layers.push_back(make_attention_block(scope / "attn" / name, channels));
    }
  }

  static Layer make_middle(const ParameterScope& scope, int64_t channels) {
    return make_sequential({make_residual_block(scope / "block_1", channels, channels),
                            make_attention_block(scope / "attn_1", channels),
                            make_residual_block(scope / "block_2", channels, channels)});
  }

  Layer make_encoder(const ParameterScope& scope) const {
    int64_t channels = base_channels;
    std::vector layers = {make_convolution(scope / "conv_in", 3, channels, 3)};
    for (int64_t level = 0; level < get_level_count(); ++level) {
      const ParameterScope down = scope / "down" / std::to_string(level);
      add_blocks(down, level, block_count, channels, layers);
      if (level + 1 < get_level_count())
        layers.push_back(make_downsample(down / "downsample", channels));
    }
    return make_sequential({make_sequential(layers), make_middle(scope / "mid", channels),
                            make_norm_swish(scope / "norm_out", channels),
                            make_convolution(scope / "conv_out", channels, latent_channels, 3)});
  }

  Layer make_decoder(const ParameterScope& scope) const {
    int64_t channels = get_channel_count(get_level_count() - 1);
    std::vector layers = {make_convolution(scope / "conv_in", latent_channels, channels, 3),
                          make_middle(scope / "mid", channels)};
    for (int64_t level = get_level_count(); level-- > 0;) {
      const ParameterScope up = scope / "up" / std::to_string(level);
      add_blocks(up, level, block_count + 1, channels, layers);
      if (level > 0) layers.push_back(make_upsample(up / "upsample", channels));
    }
    return make_sequential({make_sequential(layers), make_norm_swish(scope / "norm_out", channels),
                            make_convolution(scope / "conv_out", channels, 3, 3)});
  }

  int64_t resolution, base_channels, block_count, latent_channels;
  std::vector<int64_t> channel_multipliers, attention_resolutions;
};

// taming-transformers' autoencoder. There is no discriminator and no perceptual loss.
class Vqgan final : public ImageAutoencoder {
 public:
  explicit Vqgan(const Config& config);

  Tensor encode(const Tensor& images) const override;
  Tensor decode(const Tensor& codes) const override;

  int64_t resolution() const override { return resolution_; }
  int64_t grid_size() const override { return grid_size_; }
  int64_t codebook_size() const override { return codebook_->spec().shape[0]; }

  Reconstruction reconstruct(const Batch& batch) const override;
  ImageShape get_image_shape() const override {
    return {.token_count = 3 * resolution_ * resolution_, .vocab_size = 256};
  }
  Dimensions dimensions() const override;

 private:
  // Scales to [-1, 1], in NCHW layout.
  static Tensor normalize_images(const Tensor& images);
  // [images * grid cells, channels]
  Tensor compute_latents(const Tensor& normalized_images) const;
  Tensor find_nearest_codes(const Tensor& latents) const;
  Tensor decode_vectors(const Tensor& vectors) const;

  int64_t resolution_, grid_size_, channels_;
  double activation_count_ = 0, mac_count_ = 0;  // per image
  Layer encoder_, gumbel_projection_, decoder_;  // the projection is only for Gumbel VQ
  Parameter* codebook_;
};

Vqgan::Vqgan(const Config& config) : ImageAutoencoder(config) {
  const AutoencoderConfig autoencoder(config);
  const ParameterScope root(parameters());
  const int64_t codebook_size = config.size("n_embed", 8192),
                embedding_size = config.size("embed_dim", 256);
  resolution_ = autoencoder.resolution;
  grid_size_ = resolution_ >> (autoencoder.get_level_count() - 1);
  channels_ = autoencoder.base_channels;
  encoder_ = make_sequential(
      {autoencoder.make_encoder(root / "encoder"),
       make_convolution(root / "quant_conv", autoencoder.latent_channels, embedding_size, 1)});
  if (config.get_bool("gumbel", false))
    gumbel_projection_ = make_convolution(root / "quantize.proj", embedding_size, codebook_size, 1);
  codebook_ = root.declare(
      gumbel_projection_ ? "quantize.embed.weight" : "quantize.embedding.weight",
      {.shape = {codebook_size, embedding_size}, .init_std = 0.2, .is_embedding = true});
  decoder_ = make_sequential(
      {make_convolution(root / "post_quant_conv", embedding_size, autoencoder.latent_channels, 1),
       autoencoder.make_decoder(root / "decoder")});
  for (int64_t level = 0; level < autoencoder.get_level_count(); ++level) {
    const bool is_last_level = level + 1 == autoencoder.get_level_count();
    const double convolution_count =
        2 * (2 * autoencoder.block_count + 2 + (is_last_level ? 4 : 0));
    const double value_count = convolution_count * autoencoder.get_channel_count(level) *
                               std::pow(resolution_ >> level, 2);
    activation_count_ += 3 * value_count;
    mac_count_ += 9 * autoencoder.get_channel_count(level) * value_count;
  }
}

Dimensions Vqgan::dimensions() const {
  const int64_t bytes = get_image_shape().token_count;
  // The vocabulary is that of the `bytes` tokenizer.
  return {.vocabulary = 257,
          .context = bytes,
          .usual_context = bytes,
          .width = channels_,
          .head_width = 0,
          .other_activation_count = activation_count_,
          .other_mac_count = mac_count_};
}

Tensor Vqgan::normalize_images(const Tensor& images) {
  return images.permute({0, 3, 1, 2}).to(at::kFloat).div(127.5).sub(1);
}

Tensor Vqgan::compute_latents(const Tensor& normalized_images) const {
  Tensor x = encoder_(normalized_images.to(parameters().compute().scalar_type()));
  if (gumbel_projection_) x = gumbel_projection_(x);
  return x.permute({0, 2, 3, 1}).flatten(0, 2).to(at::kFloat);
}

// Gumbel VQ selects the most likely code here, whereas taming adds noise even outside training.
Tensor Vqgan::find_nearest_codes(const Tensor& latents) const {
  if (gumbel_projection_) return latents.argmax(1);
  const Tensor& codebook = codebook_->master();
  return codebook.square().sum(1).addmm(latents.detach(), codebook.t(), 1, -2).argmin(1);
}

Tensor Vqgan::decode_vectors(const Tensor& vectors) const {
  const Tensor grid =
      vectors.view({-1, grid_size_, grid_size_, vectors.size(1)}).permute({0, 3, 1, 2});
  return decoder_(grid.to(parameters().compute().scalar_type())).to(at::kFloat);
}

Tensor Vqgan::encode(const Tensor& images) const {
  const at::NoGradGuard no_gradients;
  return find_nearest_codes(compute_latents(normalize_images(images.to(device()))))
      .view({-1, grid_size_ * grid_size_})
      .cpu();
}

Tensor Vqgan::decode(const Tensor& codes) const {
  const at::NoGradGuard no_gradients;
  const Tensor decoded =
      decode_vectors(codebook_->master().index_select(0, codes.to(device()).flatten()));
  const Tensor bytes = decoded.clamp(-1, 1).add(1).mul(127.5).round().to(at::kByte);
  return bytes.permute({0, 2, 3, 1}).contiguous().cpu();
}

// The VQ-VAE loss: the squared reconstruction error, plus the codebook and commitment losses.
Vqgan::Reconstruction Vqgan::reconstruct(const Batch& batch) const {
  if (gumbel_projection_)
    config().throw_config_error("gumbel", "Tandem does not train the Gumbel variant");
  constexpr double kCommitment = 0.25;
  const Tensor images = normalize_images(batch.ids.view({-1, resolution_, resolution_, 3}));
  const Tensor z = compute_latents(images);
  const Tensor quantized =
      ops::get_master_with_grad(*codebook_).index_select(0, find_nearest_codes(z));
  const Tensor errors = decode_vectors(z.add(quantized.sub(z).detach())).sub(images).square();
  const Tensor codebook_loss = quantized.sub(z.detach())
                                   .square()
                                   .mean()
                                   .add(z.sub(quantized.detach()).square().mean(), kCommitment)
                                   .mul(errors.numel());
  return {errors, codebook_loss};
}

}  // namespace

Family make_family() {
  return {.model_type = "vqgan",
          .architecture = "VQModel",
          .objectives = {data::Objective::kPixels},
          .create = make<Vqgan>,
          .ignored_names = R"(loss\..*|colorize)"};
}

}  // namespace tandem::models::vqgan
