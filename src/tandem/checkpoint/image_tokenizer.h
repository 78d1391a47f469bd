// An ImageAutoencoder as the tokenizer of an ImageGenerator, whose directory includes a copy of it.
#pragma once

#include "tandem/io/image.h"
#include "tandem/models/family.h"
#include "tandem/models/image_model.h"

namespace tandem::checkpoint {

struct ImageTokenizer {
  // `source` is a Tandem model or run, or a taming-transformers .ckpt file or its directory.
  static ImageTokenizer read(const std::string& source);
  // Empty if the model has no image tokenizer.
  static std::optional<ImageTokenizer> from_model(const models::Model& model);

  // Records this tokenizer in the config of an ImageGenerator.
  void update_config(models::Config& generator_config) const;
  // The result is not allocated.
  std::unique_ptr<models::ImageAutoencoder> create_model() const;
  std::unique_ptr<models::ImageAutoencoder> load(c10::Device device) const;

  models::Config config;
  models::NamedTensors weights;
};

// Returns the center crop resized to `size`, as uint8 [size, size, 3].
at::Tensor center_crop_and_resize(const io::Image& image, int64_t size);

}  // namespace tandem::checkpoint
