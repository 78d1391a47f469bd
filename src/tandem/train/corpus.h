// Builds the training and validation datasets from a recipe and its tokenizer.
#pragma once

#include "tandem/data/prepare.h"
#include "tandem/data/sampling/sequence_iterator.h"
#include "tandem/tokenizer/tokenizer.h"
#include "tandem/train/config/recipe.h"

namespace tandem::train {

// For a run that continues a stored run's data: sets each of `data.version`, `data.objective`,
// `data.length` and `train.batch` that is `auto` to its value in that run's `run_fingerprint`. Call
// it before `open_model_bundle`.
void adopt_stored_defaults(Recipe& recipe,
                           const std::map<std::string, std::string>& run_fingerprint);

// Also resolves the defaults that depend on the data: `data.length` and `train.batch`. Collective:
// all ranks of `group` must call it. If it throws on one, it throws on all.
data::PreparedData prepare_data(Recipe& recipe, const models::Model& model,
                                const tokenizer::Tokenizer& tokenizer,
                                const distributed::ProcessGroup& group = {});

// Iterates over the sequences of `dataset` in the recipe's training order.
data::SequenceIterator make_training_iterator(const Recipe& recipe, const data::Dataset& dataset);

}  // namespace tandem::train
