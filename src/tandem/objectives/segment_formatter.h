// Shows training sequences as text.
#pragma once

#include <span>

#include "tandem/data/sampling/packed_sequence.h"
#include "tandem/tokenizer/tokenizer.h"

namespace tandem::objectives {

using TokenIds = std::span<const int32_t>;

// Segment `index` of `sequence`.
struct Segment {
  const data::PackedSequence& sequence;
  size_t index;
  TokenIds inputs, targets, source;
};

std::vector<Segment> split_segments(const data::PackedSequence& sequence);

// Each result is one line. Tokens that are in the loss are in ⟦⟧.
class SegmentFormatter {
 public:
  explicit SegmentFormatter(const tokenizer::Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // Special tokens are in ⟪⟫, to distinguish them from plain text with the same characters.
  std::string format_tokens(TokenIds ids) const;
  // The first input, and then the token after each input.
  std::string format_causal(const Segment& segment) const;
  // The inputs, with ⟦input→target⟧ where there is a target.
  std::string format_masked(const Segment& segment) const;

 private:
  const tokenizer::Tokenizer& tokenizer_;
};

}  // namespace tandem::objectives
