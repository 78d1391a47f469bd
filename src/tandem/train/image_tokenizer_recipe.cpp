#include "tandem/train/image_tokenizer_recipe.h"

#include "tandem/io/remote.h"
#include "tandem/train/output_directory.h"

namespace tandem::train {

std::optional<Recipe> load_image_tokenizer_recipe(const Recipe& recipe) {
  const std::string& path = recipe.model.image_tokenizer;
  if (!path.ends_with(".yaml") && !path.ends_with(".yml")) return std::nullopt;
  Recipe tokenizer_recipe = load_recipe(path, {});
  if (!tokenizer_recipe.model.image_tokenizer.empty() || io::is_url(tokenizer_recipe.output)) {
    tokenizer_recipe.throw_config_error(
        "an image tokenizer's recipe must train a vqgan, into a local directory");
  }
  return tokenizer_recipe;
}

std::string get_image_tokenizer_path(const Recipe& recipe) {
  const auto tokenizer_recipe = load_image_tokenizer_recipe(recipe);
  if (!tokenizer_recipe) return recipe.model.image_tokenizer;
  const io::Path directory = io::Path(tokenizer_recipe->output) / OutputDirectory::kModel;
  if (!exists(directory))
    recipe.throw_config_error("its image tokenizer is not trained yet; run `tandem train " +
                              tokenizer_recipe->source + "`");
  return directory;
}

}  // namespace tandem::train
