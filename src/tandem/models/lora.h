// LoRA adapters and parameter freezing.
#pragma once

#include "tandem/core/options.h"
#include "tandem/models/family.h"

namespace tandem::models {

// The `lora` section of a recipe.
struct LoraOptions {
  int64_t rank = 0;
  std::optional<double> alpha;
  Strings targets, train;

  void register_options(Options& options);
};

// Freezes the weights whose state-dict keys match a pattern in `freeze`. If `lora.rank` is
// positive, it adds adapters and also freezes every weight that `lora.train` does not match,
// except, with `trains_token_embeddings`, those with a vocabulary dimension.
void apply_lora_and_freeze(Model& model, const LoraOptions& lora, const Strings& freeze,
                           bool trains_token_embeddings = false);

// The name of the transformers module that contains this weight.
std::string get_module_name(const std::string& weight_name);

}  // namespace tandem::models
