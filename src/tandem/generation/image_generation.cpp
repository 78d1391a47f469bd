#include "tandem/generation/image_generation.h"

#include <ATen/ops/tensor.h>

#include <algorithm>

#include "tandem/core/integers.h"
#include "tandem/generation/decode_loop.h"

namespace tandem::generation {
namespace {

// As in training: the EOS token, the caption, and the EOS token again.
Codes make_caption_ids(Codes caption, int64_t max_length, int32_t eos_token_id) {
  if (!caption.empty() && caption.back() == eos_token_id) caption.pop_back();
  caption.resize(std::min(std::ssize(caption), max_length - 1));
  caption.insert(caption.begin(), eos_token_id);
  caption.push_back(eos_token_id);
  return caption;
}

}  // namespace

std::vector<Codes> sample_image_tokens(const models::ImageGenerator& model,
                                       const tokenizer::Tokenizer& tokenizer,
                                       const std::vector<Prompt>& captions,
                                       const GenerationOptions& settings) {
  const int64_t token_count = model.get_image_shape().token_count;
  std::vector<Codes> images(captions.size());
  std::vector<DecodeRequest> requests;
  for (size_t i = 0; i < captions.size(); ++i) {
    const auto select_tokens = [&, i](std::span<float> logits, int64_t /*length*/) {
      const double uniform = (RandomKey(settings.seed) / i).uniform(images[i].size());
      images[i].push_back(sample_token(logits, settings.sampling, uniform));
      return std::ssize(images[i]) < token_count ? Codes{images[i].back()} : Codes();
    };
    requests.push_back(
        {.prompt_ids = make_caption_ids(captions[i].ids, model.dimensions().context - token_count,
                                        tokenizer.eos_token_id()),
         .max_new_tokens = token_count,
         .select_tokens = select_tokens});
  }
  run_decode_loop(model, requests,
                  {.batch_size = settings.batch_size, .marks_generated_tokens = true});
  return images;
}

std::vector<io::Image> decode_images(const models::ImageAutoencoder& autoencoder,
                                     const std::vector<Codes>& codes) {
  std::vector<io::Image> images;
  for (const Codes& code : codes) {
    const at::Tensor rgb = autoencoder.decode(at::tensor(code));
    const uint8_t* bytes = rgb.data_ptr<uint8_t>();
    images.push_back({rgb.size(2), rgb.size(1), {bytes, bytes + rgb.numel()}});
  }
  return images;
}

io::Image make_image_grid(const std::vector<io::Image>& images, int64_t column_count) {
  constexpr int64_t kGridLineWidth = 2;
  const int64_t width = images[0].width, height = images[0].height;
  io::Image grid{
      column_count * (width + kGridLineWidth) - kGridLineWidth,
      ceil_div(std::ssize(images), column_count) * (height + kGridLineWidth) - kGridLineWidth};
  grid.rgb.assign(3 * grid.width * grid.height, 128);
  for (int64_t i = 0; i < std::ssize(images); ++i) {
    const int64_t left = i % column_count * (width + kGridLineWidth),
                  top = i / column_count * (height + kGridLineWidth);
    for (int64_t y = 0; y < height; ++y) {
      std::copy_n(&images[i].rgb[3 * y * width], 3 * width,
                  &grid.rgb[3 * ((top + y) * grid.width + left)]);
    }
  }
  return grid;
}

}  // namespace tandem::generation
