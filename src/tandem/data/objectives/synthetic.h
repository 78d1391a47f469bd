// Sequence lengths and synthetic sequences for an objective, which need no data.
#pragma once

#include <cstdint>

#include "tandem/data/options.h"
#include "tandem/data/sampling/packed_sequence.h"

namespace tandem::data {

// The maximum size of a sequence's `inputs`. Its `source` has at most `options.length` tokens.
int64_t get_max_decoder_length(const DataOptions& options);

// Returns a full-length sequence of one segment, with random ids in [0, `vocab_size`).
PackedSequence make_random_sequence(const DataOptions& options, int32_t vocab_size,
                                    int64_t global_index);

}  // namespace tandem::data
