#pragma once

#include "tandem/data/cache/token_range.h"
#include "tandem/data/sampling/sequence_dataset.h"

namespace tandem::data {

// Concatenate-and-chunk packing for the causal objective: the documents are concatenated and split
// into sequences of `length` tokens.
//
// A shuffled epoch permutes blocks of the dataset and groups them into windows. It packs each
// window's documents in a random order, and permutes the resulting sequences. Only the current
// window's layout is in memory.
std::shared_ptr<const SequenceDataset> make_concatenated_dataset(TokenRange tokens, int64_t length,
                                                                 bool isolate_documents);

}  // namespace tandem::data
