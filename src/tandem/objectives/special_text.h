#pragma once

#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/tokenizer/tokenizer.h"

namespace tandem::objectives {

// Makes the callbacks throw UserError for text that contains a special token's string.
void reject_special_text(const tokenizer::Tokenizer& tokenizer,
                         data::TokenizerCallbacks& callbacks);

}  // namespace tandem::objectives
