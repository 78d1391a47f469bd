#pragma once

#include "tandem/data/sampling/sequence_iterator.h"
#include "tandem/distributed/process_group.h"
#include "tandem/train/config/resolved_config.h"
#include "tandem/train/state.h"
#include "tandem/train/step_batch.h"

namespace tandem::train {

// Loads this rank's training sequences, for both the first stage and the main stage.
class DataLoader {
 public:
  // Each of the N ranks of `data_parallel_group` loads every Nth sequence of a batch.
  DataLoader(const ResolvedConfig& config, const data::Dataset& data, const RunState& state,
             const distributed::ProcessGroup& data_parallel_group);

  // Collective: all ranks must call.
  StepBatch load_batch(const RunState& state);
  // Call after each step. Records the position in `state`, and moves on to the main stage when the
  // first one ends.
  void on_step_end(RunState& state);

 private:
  struct OpenStage {
    data::Dataset dataset;
    data::SequenceIterator sequences;
    int64_t batch_size;
  };
  OpenStage open_stage(const Stage& stage, const data::Dataset& data) const;
  void leave_first_stage(RunState& state);

  const ResolvedConfig& config_;
  OpenStage stage_;
  distributed::ProcessGroup data_parallel_group_;
};

}  // namespace tandem::train
