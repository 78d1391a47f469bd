// Each function builds the recipe for one script's arguments. A value that the script leaves at a
// library's default is written explicitly if Tandem's default differs.
#pragma once

#include "tandem/tools/translate/arguments.h"
#include "tandem/tools/translate/recipe_builder.h"
#include "tandem/tools/translate/translate.h"

namespace tandem::translate {

constexpr auto kGpt2 = "openai-community/gpt2";

int64_t get_device_count(const Devices& devices);

// mesh-transformer-jax's train.py, with its JSON config.
void translate_gptj(const Strings& arguments, const Devices& devices, RecipeBuilder& builder);
// t5-experiments' run_t5_pretraining.py.
void translate_t5(const Strings& arguments, const Devices& devices, RecipeBuilder& builder);
// Outline2Story's train_dist_apex.py.
void translate_stories(const Strings& arguments, const Devices& devices, RecipeBuilder& builder);
// sahajBERT's run_trainer_tpu.py.
void translate_sahajbert(const Strings& arguments, const Devices& devices, RecipeBuilder& builder);

}  // namespace tandem::translate
