#include "tandem/train/data_loader.h"

#include <cmath>

#include "tandem/train/corpus.h"

namespace tandem::train {

DataLoader::DataLoader(const ResolvedConfig& config, const data::Dataset& data,
                       const RunState& state, const distributed::ProcessGroup& data_parallel_group)
    : config_(config),
      stage_(
          open_stage(state.is_in_first_stage() ? config.stages.first : config.stages.main, data)),
      data_parallel_group_(data_parallel_group) {
  stage_.sequences.restore_cursor(state.cursor);
}

DataLoader::OpenStage DataLoader::open_stage(const Stage& stage, const data::Dataset& data) const {
  const data::Dataset dataset = data.with_sequence_length(stage.sequence_length);
  return {dataset, make_training_iterator(config_.recipe, dataset), stage.batch_size};
}

StepBatch DataLoader::load_batch(const RunState& state) {
  std::vector<data::PackedSequence> sequences;
  const int64_t end = std::min(state.end_sequence, state.next_sequence + stage_.batch_size);
  for (int64_t global_index = state.next_sequence + data_parallel_group_.rank(); global_index < end;
       global_index += data_parallel_group_.size()) {
    sequences.push_back(stage_.sequences.get_sequence(global_index));
  }
  StepBatch batch = StepBatch::from_sequences(std::move(sequences));
  batch.counts = all_reduce_counts(batch.counts, data_parallel_group_);
  return batch;
}

void DataLoader::on_step_end(RunState& state) {
  if (state.step == state.first_stage_end) leave_first_stage(state);
  state.cursor = stage_.sequences.get_cursor(state.next_sequence);
}

// A different sequence length changes the sequence indices, so they are rescaled to continue at the
// same fraction of the data.
void DataLoader::leave_first_stage(RunState& state) {
  const data::Dataset previous_dataset = stage_.dataset;
  stage_ = open_stage(config_.stages.main, previous_dataset);
  stage_.sequences.restore_cursor(state.cursor);
  const double ratio =
      previous_dataset.has_known_size()
          ? static_cast<double>(stage_.dataset.get_sequence_count()) /
                previous_dataset.get_sequence_count()
          : static_cast<double>(previous_dataset.length()) / stage_.dataset.length();
  const int64_t shift = std::llround(ratio * state.next_sequence) - state.next_sequence;
  state.next_sequence += shift;
  state.end_sequence += shift;
  state.micro_batch_config = state.main_micro_batch_config;
}

}  // namespace tandem::train
