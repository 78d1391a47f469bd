// The defaults that depend on the data. Stored runs keep their own values, so these rules may
// change.
#pragma once

#include "tandem/data/prepare.h"
#include "tandem/data/sources/splits.h"
#include "tandem/models/model.h"
#include "tandem/tokenizer/tokenizer.h"
#include "tandem/train/config/recipe.h"

namespace tandem::train {

// Resolves `objective: auto` by the schema of the files that `path_lists` name, and logs what was
// recognized. It stays `auto` if nothing was. `preferred` is chosen if it can train on that schema.
void resolve_objective(data::DataOptions& options, const NamedStrings& path_lists,
                       data::Split split, const models::Model& model,
                       const tokenizer::Tokenizer& tokenizer,
                       data::Objective preferred = data::Objective::kAuto,
                       bool allow_downloads = true);

// Returns the options for preparing data before its sequence length is known: if `max_length` is
// set, no record that fits the model is truncated.
data::DataOptions get_untruncated_options(data::DataOptions options);

// Returns the smallest sequence length from `length` to `options.max_length` that fits the longest
// record of `set`.
int64_t fit_length(int64_t length, const data::PreparedSet& set, const data::DataOptions& options);

// Resolves `data.length` and `train.batch` if they are `auto`, and sets the sequence length of
// `data` accordingly.
void resolve_length_and_batch(Recipe& recipe, data::PreparedData& data);

}  // namespace tandem::train
