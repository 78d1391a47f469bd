#pragma once

#include <memory>
#include <span>
#include <vector>

#include "tandem/data/cache/pipeline.h"
#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/readers/documents.h"

namespace tandem::data {

// The fields of a record's input and of its target.
std::vector<Field> get_record_fields(const DataOptions& options);

// Each record is stored as two documents, its input and its target. Both end with the EOS token.
std::unique_ptr<TokenizationSource> make_record_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer);

// Each record of ids is stored as one document, with no tokens added.
std::unique_ptr<TokenizationSource> make_tfrecord_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer);

}  // namespace tandem::data
