#pragma once

#include <cstdint>
#include <vector>

namespace tandem::data {

constexpr int32_t kIgnoreIndex = -1;

// One sequence of the model's input, without padding.
struct PackedSequence {
  // The sequence's index over all epochs. It seeds the sequence's dropout.
  int64_t global_index = 0;
  std::vector<int32_t> inputs;
  // For each input, the id to predict, or kIgnoreIndex.
  std::vector<int32_t> targets;
  // The lengths of the segments of `inputs`. Attention stays within a segment, and positions
  // restart in each.
  std::vector<int32_t> segment_lengths;

  // For an encoder-decoder, whose decoder reads `inputs`: the encoder's ids, and for each decoder
  // segment the positive length of the source segment that it attends to. Otherwise both are empty.
  std::vector<int32_t> source, source_segment_lengths;

  // For sentence pairs: each input's token type, and each segment's label, which is 1 if its
  // sentences were swapped, 0 if not, or kIgnoreIndex. For a captioned image: type 1 for an image
  // token, and for each input the next token of the caption, or kIgnoreIndex. Otherwise both are
  // empty.
  std::vector<int32_t> token_types, labels;
};

}  // namespace tandem::data
