// Text-to-image generation.
#pragma once

#include "tandem/generation/generate.h"
#include "tandem/io/image.h"
#include "tandem/models/image_model.h"

namespace tandem::generation {

using Codes = std::vector<int32_t>;

// An image's random numbers depend only on the seed and its index. A caption that is too long is
// truncated.
std::vector<Codes> sample_image_tokens(const models::ImageGenerator& model,
                                       const tokenizer::Tokenizer& tokenizer,
                                       const std::vector<Prompt>& captions,
                                       const GenerationOptions& settings);

std::vector<io::Image> decode_images(const models::ImageAutoencoder& autoencoder,
                                     const std::vector<Codes>& codes);

// Arranges images of equal size in a grid of `column_count` columns, with thin lines between them.
io::Image make_image_grid(const std::vector<io::Image>& images, int64_t column_count);

}  // namespace tandem::generation
