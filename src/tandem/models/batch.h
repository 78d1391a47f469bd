#pragma once

#include <optional>
#include <span>

#include "tandem/core/random.h"
#include "tandem/data/sampling/packed_sequence.h"
#include "tandem/ops/layout.h"

namespace tandem::models {

using at::Tensor;

// Sequences concatenated on a device. All tensors are int32.
struct Batch {
  ops::VarlenLayout rows;
  Tensor ids;                  // [tokens]
  ops::Targets targets;        // [tokens with a target]
  Tensor target_indices;       // their token indices; undefined if every token has a target
  Tensor last_target_indices;  // the index in `targets` of each sequence's last target
  Tensor type_ids;             // [tokens]; undefined if the sequences have none

  // The encoder's input.
  struct Source {
    ops::VarlenLayout layout;
    Tensor ids;
  };
  std::optional<Source> source;
  // The segments of `rows`, each with its range of the source as keys.
  std::optional<ops::VarlenLayout> cross_attention_layout;

  // For each segment or token that has a label: the index of its first token, and the label.
  struct Labels {
    Tensor token_indices;
    ops::Targets values;
  };
  std::optional<Labels> labels;
};

// Dropout is enabled if `dropout` is set. A token's masks depend only on that key, its sequence's
// global index and its position in the sequence, so they do not depend on how sequences are
// batched.
Batch make_batch(std::span<const data::PackedSequence> sequences, c10::Device device,
                 std::optional<RandomKey> dropout = std::nullopt);

// The same, padded to one of a few shapes so that a CUDA graph serves many batches: with segments
// that have no targets, with empty slots, and with ignored targets. `max_length` is data.length.
Batch make_static_batch(std::span<const data::PackedSequence> sequences, c10::Device device,
                        RandomKey dropout, int64_t max_length);

}  // namespace tandem::models
