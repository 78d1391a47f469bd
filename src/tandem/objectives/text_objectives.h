// The objectives whose loss is the cross-entropy of the next token.
#pragma once

#include "tandem/objectives/objective.h"

namespace tandem::objectives {

// Documents, or prompts with completions.
std::unique_ptr<const Objective> make_causal_objective(const data::DataOptions& options);
std::unique_ptr<const Objective> make_chat_objective(const data::DataOptions& options);
// For an encoder-decoder.
std::unique_ptr<const Objective> make_seq2seq_objective(const data::DataOptions& options);

}  // namespace tandem::objectives
