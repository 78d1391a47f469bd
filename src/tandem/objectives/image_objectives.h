#pragma once

#include "tandem/objectives/objective.h"

namespace tandem::objectives {

// For an ImageGenerator: a weighted mean of the losses of the image's codes and of its caption.
std::unique_ptr<const Objective> make_captioned_image_objective(const data::DataOptions& options);
// For an ImageAutoencoder: the VQ-VAE loss, which is the squared error plus the codebook loss.
std::unique_ptr<const Objective> make_reconstruction_objective(const data::DataOptions& options);

}  // namespace tandem::objectives
