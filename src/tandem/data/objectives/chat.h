#pragma once

#include "tandem/data/cache/pipeline.h"

namespace tandem::data {

// Each conversation is stored as two documents: its ids, and its loss mask (1 for an id that is in
// the loss, else 0).
std::unique_ptr<TokenizationSource> make_chat_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer);

}  // namespace tandem::data
