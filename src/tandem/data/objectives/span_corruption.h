// The arithmetic of span corruption (Raffel et al., 2020).
#pragma once

#include <cstdint>

#include "tandem/data/options.h"

namespace tandem::data {

// The token and span counts for corrupting a chunk of at least two tokens.
struct SpanCorruptionCounts {
  SpanCorruptionCounts(int64_t token_count, const DataOptions& options);

  // The source and the target each have one sentinel per span, and the EOS token.
  int64_t get_source_length() const { return token_count - masked_count + span_count + 1; }
  int64_t get_target_length() const { return masked_count + span_count + 1; }

  int64_t token_count, masked_count, span_count;
};

// Returns the counts for the longest chunk whose source fits in `options.length`. Throws UserError
// if `options.length` or `options.target_length` is too small.
SpanCorruptionCounts find_max_span_corruption(const DataOptions& options);

// Returns how many of `token_count` tokens are masked: at least one.
int64_t compute_masked_count(int64_t token_count, const DataOptions& options);

}  // namespace tandem::data
