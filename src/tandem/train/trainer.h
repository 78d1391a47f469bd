#pragma once

#include "tandem/logging/metrics_logger.h"
#include "tandem/train/engine.h"
#include "tandem/train/run_setup.h"
#include "tandem/train/trainer_callback.h"

namespace tandem::train {

// The training loop: optimizer steps, with logging, validation and checkpoints between them.
// Collective: all ranks must make each call.
class Trainer {
 public:
  // Allocates the model, loads its weights, and creates the output directory.
  Trainer(RunSetup& setup, const EngineFactory& make_engine,
          std::vector<TrainerCallback*> callbacks);

  // Runs until the last step, early stopping or a stop signal, and then saves the last completed
  // step. If the run is finished, exports the model and returns true. Throws if the final model's
  // loss is not finite.
  bool run();

  const RunState& state() const { return state_; }
  // Returns the stop signal that any rank has received, or 0.
  int get_global_stop_signal() const;

 private:
  void run_steps();
  bool is_finished() const;
  // Whether the last step reached or passed a multiple of `interval`.
  bool is_interval_reached(int64_t interval) const;
  std::function<bool()> make_stop_callback() const;
  void log_step(const StepResult& result, double tokens_per_second);
  void validate_and_save();
  void run_validation(bool is_periodic);
  void update_best_metric(const ValidationResult& validation, bool is_periodic);
  bool has_diverged() const;
  // Whether the weights, and their loss on a random sequence, are finite.
  bool has_finite_weights() const;
  void save_checkpoint(bool in_background);

  const RunSetup& setup_;
  const ResolvedConfig& config_;
  const distributed::DeviceMesh& mesh_;
  models::Model& model_;
  std::vector<TrainerCallback*> callbacks_;
  RunState state_;
  std::optional<double> peak_tokens_per_second_;
  std::unique_ptr<TrainingEngine> engine_;
  checkpoint::LoraBase lora_base_;
  int64_t previous_step_ = 0;
  // A pretrained model may have a token that the data never uses, whose embedding is not finite.
  bool has_finite_initial_weights_ = true;
  std::optional<int64_t> non_finite_validation_step_;
  std::optional<logging::MetricsLogger> metrics_logger_;  // only on rank 0
  std::optional<checkpoint::CheckpointWriter> writer_;
};

}  // namespace tandem::train
