#pragma once

#include "tandem/objectives/objective.h"

namespace tandem::objectives {

// Masked tokens are the targets. With `data.sentence_order`, a segment's label is whether its two
// halves were swapped.
std::unique_ptr<const Objective> make_masked_lm_objective(const data::DataOptions& options);

}  // namespace tandem::objectives
