#pragma once

#include "tandem/logging/metrics_logger.h"
#include "tandem/train/state.h"

namespace tandem::train {

// Work that a Trainer does besides training. Every rank makes each call.
class TrainerCallback {
 public:
  virtual ~TrainerCallback() = default;

  // Called after each validation that follows a step, unless its loss is not finite or the run is
  // stopping. The model has the run's global weights. `logger` is null except on rank 0.
  virtual void on_validation_end(const RunState& state, logging::MetricsLogger* logger) = 0;
};

}  // namespace tandem::train
