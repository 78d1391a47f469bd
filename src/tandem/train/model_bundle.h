// Opens the model and the tokenizer of a recipe.
#pragma once

#include <memory>
#include <optional>

#include "tandem/checkpoint/load_model.h"
#include "tandem/tokenizer/tokenizer.h"
#include "tandem/train/config/recipe.h"
#include "tandem/train/corpus.h"

namespace tandem::train {

struct ModelBundle {
  std::unique_ptr<models::Model> model;  // declared, but not yet allocated
  std::unique_ptr<tokenizer::Tokenizer> tokenizer;
  std::optional<checkpoint::Weights> weights;  // empty for random initialization
};

// Opens the model's config and the tokenizer, and checks that they are compatible. Then resolves
// the recipe's defaults that depend on the model: those of `resolve_data_options`, and the
// optimizer's. Without `allow_data_downloads`, only local data determines `data.objective: auto`.
ModelBundle open_model_bundle(Recipe& recipe, bool allow_data_downloads = true);

// Like `open_model_bundle`, from one of the run's checkpoints, for when the recipe's sources no
// longer exist.
ModelBundle open_checkpoint_bundle(Recipe& recipe, const io::Path& checkpoint);

// Opens only the model, for use with synthetic sequences. By default it is GPT-2 124M.
std::unique_ptr<models::Model> open_model_without_tokenizer(Recipe& recipe);

// Applies `train.threads` and `train.tf32`, and resolves `train.device` and `train.precision`.
runtime::DeviceConfig configure_device(const TrainOptions& options);

// Resolves the objective and the sequence length for `model`, and throws UserError for values that
// it does not support. `location` is the prefix of the error messages.
void resolve_data_options(data::DataOptions& data, const models::Model& model,
                          const std::string& location);

}  // namespace tandem::train
