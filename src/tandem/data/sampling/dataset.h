#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "tandem/data/sampling/sequence_dataset.h"

namespace tandem::data {

// Tokens packed into sequences for an objective. Copies are cheap and share the token store.
class Dataset {
 public:
  using Builder = std::function<std::shared_ptr<const SequenceDataset>(int64_t length)>;

  Dataset(Builder build, int64_t length)
      : build_(std::move(build)), length_(length), sequences_(build_(length)) {}

  // Returns the same tokens packed into sequences of `length`, without tokenizing them again.
  Dataset with_sequence_length(int64_t length) const;

  // Equal for datasets with the same tokens, regardless of the location and format of their text.
  // Streamed remote files are identified by their names and versions.
  std::string get_fingerprint() const { return sequences_->get_fingerprint(); }

  // False for streamed remote files, even if they are cached. For such a dataset, `get_counts` and
  // `get_sequence_count` fetch and tokenize all files.
  bool has_known_size() const { return sequences_->has_known_size(); }
  DatasetCounts get_counts() const { return sequences_->get_counts(); }
  int64_t get_document_count() const { return get_counts().document_count; }
  int64_t get_sequence_count() const { return get_counts().sequence_count; }
  // The number of targets in the loss per epoch; 0 unless `has_known_size()`.
  int64_t get_target_count() const { return has_known_size() ? get_counts().target_count : 0; }
  // The mean. Empty for concatenate-and-chunk packing, and unless `has_known_size()`.
  std::optional<double> get_examples_per_sequence() const;
  int64_t length() const { return length_; }

  // Returns sequence `index` of an unshuffled epoch with a fixed noise key.
  PackedSequence get_sequence(int64_t index) const;

  const std::shared_ptr<const SequenceDataset>& sequences() const { return sequences_; }

 private:
  Builder build_;
  int64_t length_;
  std::shared_ptr<const SequenceDataset> sequences_;
};

// The sequences to evaluate on: the entire dataset, or `max_sequences` evenly spaced ones.
class EvalSubset {
 public:
  // A `max_sequences` of 0 means no limit.
  explicit EvalSubset(Dataset dataset, int64_t max_sequences = 0);

  int64_t size() const { return size_; }
  PackedSequence get_sequence(int64_t index) const;

 private:
  Dataset dataset_;
  int64_t size_;
};

}  // namespace tandem::data
