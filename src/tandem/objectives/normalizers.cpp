#include "tandem/objectives/normalizers.h"

#include <algorithm>

namespace tandem::objectives {

BatchCounts BatchCounts::from_sequences(std::span<const data::PackedSequence> sequences) {
  const auto count_unmasked = [](const std::vector<int32_t>& ids) {
    return std::ssize(ids) - std::ranges::count(ids, data::kIgnoreIndex);
  };
  BatchCounts counts{.sequence_count = std::ssize(sequences)};
  for (const data::PackedSequence& sequence : sequences) {
    const int64_t target_count = count_unmasked(sequence.targets);
    counts.token_count += std::ssize(sequence.inputs) + std::ssize(sequence.source);
    counts.item_counts[Normalizer::kTarget] += target_count;
    counts.item_counts[Normalizer::kLabel] += count_unmasked(sequence.labels);
    counts.item_counts[Normalizer::kSequenceWithTargets] += target_count > 0 ? 1 : 0;
  }
  return counts;
}

double BatchCounts::get_denominator(Normalizer normalizer) const {
  return std::max<int64_t>(1, item_counts[normalizer]);
}

LossScales BatchCounts::compute_scales(double numerator) const {
  LossScales scales;
  for (size_t i = 0; i < scales.values.size(); ++i)
    scales.values[i] = numerator / get_denominator(static_cast<Normalizer>(i));
  return scales;
}

}  // namespace tandem::objectives
