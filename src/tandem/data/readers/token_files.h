// Pre-tokenized files. TFRecord files are read by `make_tfrecord_tokenization_source`.
#pragma once

#include "tandem/data/cache/pipeline.h"

namespace tandem::data {

// Each record of `input_ids` becomes two documents: its ids, and its loss mask.
std::unique_ptr<TokenizationSource> make_token_record_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer);

// nanoGPT's and llm.c's `.bin` files: a flat array of ids, in which each EOS token ends a document.
std::unique_ptr<TokenizationSource> make_token_stream_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer);

// Throws UserError, starting with `location`, unless `id` is below `tokenizer.vocab_size`.
void validate_token_id(int64_t id, const TokenizerCallbacks& tokenizer,
                       const std::string& location);

}  // namespace tandem::data
