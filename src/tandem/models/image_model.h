// The interfaces of models of images. Code outside a model's directory uses only these.
#pragma once

#include <map>

#include "tandem/models/model.h"

namespace tandem::models {

class ImageModel : public Model {
 public:
  // An image is `token_count` integers in [0, `vocab_size`).
  struct ImageShape {
    int64_t token_count, vocab_size;
  };

  using Model::Model;
  virtual ImageShape get_image_shape() const = 0;
  bool supports_frozen_weights() const final { return false; }
  std::optional<std::string> get_non_generative_kind() const final { return "an image model"; }
};

// Converts between square images and grids of codes. A training sequence is an image's bytes.
class ImageAutoencoder : public ImageModel {
 public:
  struct Reconstruction {
    Tensor squared_errors;  // one for each byte
    Tensor codebook_loss;   // a scalar, on the scale of their sum
  };

  using ImageModel::ImageModel;
  // uint8 [images, resolution, resolution, 3] to int64 [images, grid_size * grid_size], and back.
  virtual Tensor encode(const Tensor& images) const = 0;
  virtual Tensor decode(const Tensor& codes) const = 0;
  // Encodes and decodes the batch's images, with gradients.
  virtual Reconstruction reconstruct(const Batch& batch) const = 0;
  virtual int64_t resolution() const = 0;
  virtual int64_t grid_size() const = 0;
  virtual int64_t codebook_size() const = 0;
};

// Predicts an autoencoder's codes from a caption. The codes have token type 1 and are the targets;
// the caption's tokens are the labels.
class ImageGenerator : public ImageModel {
 public:
  using ImageModel::ImageModel;
  // The fraction of the loss that the codes contribute.
  virtual double get_image_loss_weight() const = 0;

  // The autoencoder's tensors, which are saved with the model and never trained.
  std::map<std::string, Tensor> image_tokenizer_weights;
};

// Returns `model` as an `Interface`, or null if it does not implement that.
template <typename Interface>
const Interface* find_interface(const Model& model) {
  return dynamic_cast<const Interface*>(&model);
}

}  // namespace tandem::models
