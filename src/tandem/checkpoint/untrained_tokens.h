// Finds tokens that a pretrained model reserves, but was never trained on.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>

#include "tandem/tokenizer/tokenizer.h"

namespace tandem::checkpoint {

// Returns those of `token_ids` whose row in `embedding`, an input or output embedding of shape
// [vocab_size, hidden_size], is nearly zero or the mean row, or for a special token, nearly
// parallel to another row.
std::set<int32_t> find_untrained_tokens(const at::Tensor& embedding,
                                        const std::set<int32_t>& token_ids,
                                        const tokenizer::Tokenizer& tokenizer);

}  // namespace tandem::checkpoint
