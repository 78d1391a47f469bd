#pragma once

#include <string>
#include <vector>

#include "tandem/data/sampling/sequence_dataset.h"

namespace tandem::data {

struct MixtureComponent {
  std::string name;
  double weight;
  std::shared_ptr<const SequenceDataset> sequences;
};

// Interleaves the sequences of `sets`, each of which runs through its own epochs. The schedule is
// deterministic: in any contiguous range of sequences, each set's count is within
// ceil(log2(sets.size())) of its weighted fraction. The epoch size is the sum of the sets' epoch
// sizes.
std::shared_ptr<const SequenceDataset> make_mixture_dataset(std::vector<MixtureComponent> sets);

}  // namespace tandem::data
