// Packing of examples into sequences. Each example becomes one segment of one sequence.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "tandem/data/cache/token_range.h"
#include "tandem/data/options.h"
#include "tandem/data/sampling/sequence_dataset.h"

namespace tandem::data {

struct Example {
  // The objective defines the units of `start` and `size`. `start` is unique within a dataset.
  int64_t start;
  int32_t size;
  // Upper bounds, over all noise keys, on the tokens that the example adds to a sequence's `source`
  // and `inputs`.
  int32_t source_length, input_length;
};

// The examples that an objective builds from a token range.
struct ExampleList {
  void add(int64_t start, int64_t size, int64_t source_length, int64_t input_length,
           int64_t target_count);

  std::vector<Example> items;
  DatasetCounts counts;
  // Appends `example` to `sequence`.
  std::function<void(const Example& example, RandomKey noise_key, PackedSequence& sequence)> write;
};

// With `options.shuffle`, uses best-fit packing; otherwise the examples keep their order. A
// shuffled epoch permutes the sequences, and also permutes the examples of equal lengths among
// their slots.
std::shared_ptr<const SequenceDataset> pack_examples(ExampleList examples, std::string fingerprint,
                                                     const DataOptions& options);

// Appends a segment that predicts each of `ids` but the first from those before it.
void add_causal_segment(std::span<const int32_t> ids, PackedSequence& sequence);

// Appends a segment that predicts `target` from `source`.
void add_source_and_target(std::span<const int32_t> source, std::span<const int32_t> target,
                           int32_t decoder_start_token_id, PackedSequence& sequence);

}  // namespace tandem::data
