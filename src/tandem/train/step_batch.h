#pragma once

#include "tandem/distributed/process_group.h"
#include "tandem/objectives/normalizers.h"

namespace tandem::train {

struct StepBatch {
  // Counts only `sequences`, as for a step of a single process.
  static StepBatch from_sequences(std::vector<data::PackedSequence> sequences);

  std::vector<data::PackedSequence> sequences;  // this rank's
  objectives::BatchCounts counts;               // over all ranks
};

// Sums the counts over `group`. Collective: all ranks must call.
objectives::BatchCounts all_reduce_counts(objectives::BatchCounts counts,
                                          const distributed::ProcessGroup& group);

}  // namespace tandem::train
