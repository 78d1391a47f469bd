#include "tandem/data/objectives/synthetic.h"

#include <algorithm>

#include "tandem/data/objectives/images.h"
#include "tandem/data/objectives/span_corruption.h"
#include "tandem/data/sampling/permutation.h"

namespace tandem::data {

int64_t get_max_decoder_length(const DataOptions& options) {
  const int64_t length = options.length.value();
  if (!has_source(options.objective)) return length;
  const bool is_span_corruption = options.objective == Objective::kSpanCorruption;
  return options.target_length.value_or(
      is_span_corruption ? find_max_span_corruption(options).get_target_length() : length);
}

PackedSequence make_random_sequence(const DataOptions& options, int32_t vocab_size,
                                    int64_t global_index) {
  const RandomKey key(global_index);
  const auto sample_ids = [&](std::string_view name, int64_t size) {
    const int64_t bound = name == "picture" ? options.image.vocab_size : vocab_size;
    const RandomKey stream_key = key / name;
    std::vector<int32_t> ids(size);
    for (int64_t i = 0; i < size; ++i)
      ids[i] = static_cast<int32_t>(stream_key.uniform_int(i, bound));
    return ids;
  };
  const int64_t size = options.objective == Objective::kSpanCorruption
                           ? find_max_span_corruption(options).get_target_length()
                           : get_max_decoder_length(options);
  PackedSequence sequence{.global_index = global_index,
                          .inputs = sample_ids("inputs", size),
                          .targets = sample_ids("targets", size),
                          .segment_lengths = {static_cast<int32_t>(size)}};
  if (options.objective == Objective::kPixels) sequence.inputs = sample_ids("picture", size);
  if (options.objective == Objective::kCaptioned) {
    add_captioned_image(sample_ids("text", size + 1 - options.image.token_count),
                        sample_ids("picture", options.image.token_count), sequence);
  }
  if (has_source(options.objective)) {
    sequence.source = sample_ids("source", options.length.value());
    sequence.source_segment_lengths = {static_cast<int32_t>(sequence.source.size())};
  }
  if (options.objective == Objective::kMasked) {
    std::fill(sequence.targets.begin() + compute_masked_count(size, options),
              sequence.targets.end(), kIgnoreIndex);
    shuffle(sequence.targets, key / "scored");
    sequence.token_types.resize(options.sentence_order ? size / 2 : size, 0);
    sequence.token_types.resize(size, 1);
    sequence.labels = {options.sentence_order ? static_cast<int32_t>(key.uniform_int(0, 2))
                                              : kIgnoreIndex};
  }
  return sequence;
}

}  // namespace tandem::data
