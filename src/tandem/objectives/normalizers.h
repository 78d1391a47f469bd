// The counts by which the sums in a loss are divided, so that a step does not depend on how its
// batch is split.
#pragma once

#include <array>
#include <span>

#include "tandem/data/sampling/packed_sequence.h"

namespace tandem::objectives {

// The items over which a loss term is a mean.
enum class Normalizer { kTarget, kLabel, kSequenceWithTargets };

template <typename T>
struct PerNormalizer {
  T& operator[](Normalizer normalizer) { return values[static_cast<size_t>(normalizer)]; }
  T operator[](Normalizer normalizer) const { return values[static_cast<size_t>(normalizer)]; }

  std::array<T, 3> values{};
};

// Multiplies the sum of each loss term before the backward pass.
using LossScales = PerNormalizer<double>;
constexpr LossScales kUnitScales{{1, 1, 1}};

struct BatchCounts {
  static BatchCounts from_sequences(std::span<const data::PackedSequence> sequences);

  // The count, or 1 if it is 0.
  double get_denominator(Normalizer normalizer) const;
  // `numerator` divided by each denominator.
  LossScales compute_scales(double numerator) const;

  int64_t sequence_count = 0;
  int64_t token_count = 0;  // including encoder tokens
  PerNormalizer<int64_t> item_counts;
};

}  // namespace tandem::objectives
