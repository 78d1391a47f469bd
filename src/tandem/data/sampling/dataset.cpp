#include "tandem/data/sampling/dataset.h"

#include <algorithm>
#include <format>

#include "tandem/data/sampling/sequence_iterator.h"

namespace tandem::data {

Dataset Dataset::with_sequence_length(int64_t length) const {
  return length == length_ ? *this : Dataset(build_, length);
}

std::optional<double> Dataset::get_examples_per_sequence() const {
  const DatasetCounts counts = has_known_size() ? get_counts() : DatasetCounts();
  if (counts.example_count == 0) return std::nullopt;
  return static_cast<double>(counts.example_count) / static_cast<double>(counts.sequence_count);
}

PackedSequence Dataset::get_sequence(int64_t index) const {
  if (index < 0 || index >= get_sequence_count()) {
    throw std::out_of_range(
        std::format("sequence index {} is outside [0, {})", index, get_sequence_count()));
  }
  return SequenceIterator(*this, RandomKey(), /*shuffle=*/false).get_sequence(index);
}

EvalSubset::EvalSubset(Dataset dataset, int64_t max_sequences)
    : dataset_(std::move(dataset)), size_(dataset_.get_sequence_count()) {
  if (max_sequences > 0) size_ = std::min(size_, max_sequences);
}

PackedSequence EvalSubset::get_sequence(int64_t index) const {
  return dataset_.get_sequence(
      static_cast<int64_t>(__int128{index} * dataset_.get_sequence_count() / size_));
}

}  // namespace tandem::data
