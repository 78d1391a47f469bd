#include "tandem/train/step_batch.h"

#include <ATen/ops/tensor.h>

#include "tandem/ops/parallel/collectives.h"

namespace tandem::train {

StepBatch StepBatch::from_sequences(std::vector<data::PackedSequence> sequences) {
  const auto counts = objectives::BatchCounts::from_sequences(sequences);
  return {std::move(sequences), counts};
}

objectives::BatchCounts all_reduce_counts(objectives::BatchCounts counts,
                                          const distributed::ProcessGroup& group) {
  if (group.size() == 1) return counts;
  std::vector<int64_t*> fields{&counts.sequence_count, &counts.token_count};
  for (int64_t& count : counts.item_counts.values) fields.push_back(&count);
  std::vector<int64_t> local_values;
  local_values.reserve(fields.size());
  for (const int64_t* field : fields) local_values.push_back(*field);
  const at::Tensor sums = ops::all_reduce(at::tensor(local_values), group);
  for (size_t i = 0; i < fields.size(); ++i) *fields[i] = sums.data_ptr<int64_t>()[i];
  return counts;
}

}  // namespace tandem::train
