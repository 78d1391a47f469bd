#include "tandem/checkpoint/image_tokenizer.h"

#include <ATen/ops/_upsample_bilinear2d_aa.h>
#include <ATen/ops/from_blob.h>

#include <set>

#include "tandem/checkpoint/checkpoints.h"
#include "tandem/core/error.h"
#include "tandem/models/builtin.h"

namespace tandem::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr auto kImageTokenizerKey = "image_tokenizer";

ImageTokenizer read_foreign_checkpoint(const io::Path& file) {
  models::NamedTensors weights = read_torch_file(file);
  models::Config config = models::import_autoencoder(file, weights);
  return {std::move(config), std::move(weights)};
}

}  // namespace

ImageTokenizer ImageTokenizer::read(const std::string& source) {
  if (fs::is_regular_file(source)) return read_foreign_checkpoint(source);
  const auto checkpoints =
      io::list_files_with_extension({source, io::Path(source) / "checkpoints"}, ".ckpt");
  if (checkpoints.size() > 1) throw UserError("{} contains several .ckpt files; name one", source);
  if (!checkpoints.empty()) return read_foreign_checkpoint(*checkpoints.begin());
  const io::Repository repository = open_repository(source);
  const models::Config config = read_config(repository.get("config.json"));
  ImageTokenizer tokenizer{config};
  tokenizer.create_model();  // rejects any other kind of model before its weights are read
  tokenizer.weights = read_weights(repository);
  return tokenizer;
}

std::optional<ImageTokenizer> ImageTokenizer::from_model(const models::Model& model) {
  const auto* generator = models::find_interface<models::ImageGenerator>(model);
  if (generator == nullptr || generator->image_tokenizer_weights.empty()) return std::nullopt;
  return ImageTokenizer{
      {model.config().values().value(kImageTokenizerKey, nlohmann::json()), "the image tokenizer"},
      generator->image_tokenizer_weights};
}

void ImageTokenizer::update_config(models::Config& generator_config) const {
  generator_config.set(kImageTokenizerKey, config.values());
  models::find_family(generator_config).match_image_tokenizer(generator_config, *create_model());
}

std::unique_ptr<models::ImageAutoencoder> ImageTokenizer::create_model() const {
  auto model = models::create_model(config);
  if (models::find_interface<models::ImageAutoencoder>(*model) == nullptr)
    config.throw_config_error("model_type", "this must be a vqgan");
  return std::unique_ptr<models::ImageAutoencoder>(
      static_cast<models::ImageAutoencoder*>(model.release()));
}

// In float32, since near ties between codes would otherwise be resolved differently on each device.
std::unique_ptr<models::ImageAutoencoder> ImageTokenizer::load(c10::Device device) const {
  auto autoencoder = create_model();
  autoencoder->parameters().allocate({device}, /*gradients=*/false);
  load_tensors(*autoencoder, weights, "the image tokenizer");
  return autoencoder;
}

at::Tensor center_crop_and_resize(const io::Image& image, int64_t size) {
  const int64_t side = std::min(image.width, image.height);
  const at::Tensor crop = at::from_blob(const_cast<uint8_t*>(image.rgb.data()),
                                        {image.height, image.width, 3}, at::kByte)
                              .narrow(0, (image.height - side) / 2, side)
                              .narrow(1, (image.width - side) / 2, side);
  const at::Tensor channels_first = crop.permute({2, 0, 1}).unsqueeze(0).to(at::kFloat);
  const at::Tensor resized =
      at::_upsample_bilinear2d_aa(channels_first, {size, size}, /*align_corners=*/false);
  return resized[0].permute({1, 2, 0}).round().to(at::kByte).contiguous();
}

}  // namespace tandem::checkpoint
