#pragma once

#include "tandem/train/config/recipe.h"

namespace tandem::train {

// Returns the recipe that `model.image_tokenizer` names, if it names one.
std::optional<Recipe> load_image_tokenizer_recipe(const Recipe& recipe);

// Returns the path of the image tokenizer that `model.image_tokenizer` names or trains.
std::string get_image_tokenizer_path(const Recipe& recipe);

}  // namespace tandem::train
