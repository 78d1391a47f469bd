#pragma once

#include <map>
#include <optional>
#include <string>

#include <nlohmann/json_fwd.hpp>

#include "tandem/optim/loss_scale.h"
#include "tandem/optim/schedule.h"
#include "tandem/train/memory_plan.h"

namespace tandem::train {

// Names and values of all settings that determine a run's result, and must match on resume.
using RunFingerprint = std::map<std::string, std::string>;

// The contents of a checkpoint besides tensors.
struct RunState {
  int64_t step = 0;                  // completed steps, including skipped ones
  int64_t optimizer_step_count = 0;  // steps that changed the weights
  int64_t first_sequence = 0;        // the index from which epochs are counted
  int64_t next_sequence = 0;         // the global index of the first unused sequence
  int64_t end_sequence = 0;          // the run ends before this index
  std::string cursor;                // the SequenceIterator's position
  int64_t first_stage_end = 0;       // the step at which the first stage ends
  int64_t token_count = 0;
  int64_t consecutive_skip_count = 0;
  optim::LossScale loss_scale;

  int64_t validated_step = -1;
  std::optional<int64_t> best_step;
  double best_score = 0;               // a ValidationResult::score
  std::string best_score_fingerprint;  // the data and metric of `best_score`
  int64_t validations_since_best = 0;  // counts only periodic validations

  MicroBatchConfig micro_batch_config;       // of the next step
  MicroBatchConfig main_micro_batch_config;  // of the steps after the first stage
  int64_t schedule_start = 0;  // a step; negative if the schedule began in another run
  int64_t warmup_steps = 0;
  optim::PlateauState plateau;
  RunFingerprint run_fingerprint;
  int64_t model_version = 1;       // see models::kModelVersion
  std::string source_fingerprint;  // of the weights of model.from; may be empty
  std::string swarm;               // a peer's serialized ContributionStats

  bool is_finished() const { return next_sequence >= end_sequence; }
  bool is_in_first_stage() const { return step < first_stage_end; }
};

nlohmann::json encode_run_state(const RunState& state);
RunState decode_run_state(const nlohmann::json& json);

}  // namespace tandem::train
