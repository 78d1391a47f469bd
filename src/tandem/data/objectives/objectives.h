// Builds each objective's examples from stored tokens.
#pragma once

#include "tandem/data/cache/tokenize.h"
#include "tandem/data/cache/tokenizer_callbacks.h"
#include "tandem/data/sampling/examples.h"

namespace tandem::data {

// Builds the sequences of `options.objective`. The result may be empty.
std::shared_ptr<const SequenceDataset> build_dataset(const TokenRange& tokens,
                                                     TokenInput token_input,
                                                     const DataOptions& options,
                                                     const TokenizerCallbacks& tokenizer);

// From documents.
ExampleList make_span_corruption_examples(const TokenRange& tokens, const DataOptions& options,
                                          const TokenizerCallbacks& tokenizer);
ExampleList make_prefix_lm_examples(const TokenRange& tokens, const DataOptions& options,
                                    const TokenizerCallbacks& tokenizer);
ExampleList make_masked_lm_examples(const TokenRange& tokens, const DataOptions& options,
                                    const TokenizerCallbacks& tokenizer);

// From records. Each is stored as two documents: its input, and then its target.
ExampleList make_completion_examples(const TokenRange& tokens, const DataOptions& options);
ExampleList make_chat_examples(const TokenRange& tokens, const DataOptions& options);
ExampleList make_story_examples(const TokenRange& tokens, const DataOptions& options);
ExampleList make_pair_examples(const TokenRange& tokens, const DataOptions& options);

// From records of ids. Each is stored as one document, with no EOS token added.
ExampleList make_tfrecord_examples(const TokenRange& tokens, const DataOptions& options,
                                   const TokenizerCallbacks& tokenizer);

// From records of `input_ids`. Each is stored as two documents: its ids, and then its loss mask.
ExampleList make_token_record_examples(const TokenRange& tokens, const DataOptions& options);

}  // namespace tandem::data
