#pragma once

#include <span>

#include "tandem/data/cache/token_store.h"
#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/options.h"
#include "tandem/data/sources/sources.h"
#include "tandem/distributed/collective_errors.h"

namespace tandem::data {

// Whether files contain token ids already, and in which form.
enum class TokenInput { kNone, kTfRecord, kRecords, kStream };

// Reads the first record if the file format does not determine the result.
TokenInput detect_token_input(std::span<const Source> sources, const DataOptions& options);

// Appends the files' documents or records to a store, as `encode_all` does. Returns how many were
// dropped as empty.
int64_t tokenize(std::span<const Source> sources, const DataOptions& options,
                 const TokenizerCallbacks& tokenizer, const distributed::ProcessGroup& group,
                 TokenStoreWriter* writer);

}  // namespace tandem::data
