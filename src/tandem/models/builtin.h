// The families that Tandem includes. No other file outside a family's directory names one.
#pragma once

#include <deque>

#include "tandem/io/file.h"
#include "tandem/models/family.h"

namespace tandem::models {

std::deque<Family> make_builtin_families();

// The `model_type` of a benchmark or a dry run that names no model.
std::string get_default_model_type();

// A causal language model that trains in a moment.
Config make_tiny_config(int64_t vocab_size);

// The config of an ImageAutoencoder whose `weights` are from a training framework's `checkpoint`
// file. Removes the tensors that do not belong to the model.
Config import_autoencoder(const io::Path& checkpoint, NamedTensors& weights);

}  // namespace tandem::models
