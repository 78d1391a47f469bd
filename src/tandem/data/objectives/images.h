// Records with a `caption` and a `code`, which is an image as an image tokenizer's codes or as RGB
// bytes.
#pragma once

#include <memory>

#include "tandem/data/cache/pipeline.h"
#include "tandem/data/sampling/examples.h"

namespace tandem::data {

// Each record that passes the filters is stored as two documents: its caption with the EOS token,
// and its codes.
std::unique_ptr<TokenizationSource> make_image_tokenization_source(
    std::span<const Source> sources, const DataOptions& options,
    const TokenizerCallbacks& tokenizer);

// One example per sequence.
ExampleList make_image_examples(const TokenRange& tokens, const DataOptions& options,
                                const TokenizerCallbacks& tokenizer);

// `text` starts and ends with the EOS token. Its next-token targets are stored in
// `sequence.labels`.
void add_captioned_image(std::span<const int32_t> text, std::span<const int32_t> codes,
                         PackedSequence& sequence);

}  // namespace tandem::data
