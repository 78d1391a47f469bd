// The interface through which the training loop runs optimizer steps.
#pragma once

#include <functional>
#include <optional>

#include "tandem/data/sampling/dataset.h"
#include "tandem/train/train_step.h"

namespace tandem::train {

// Its state is saved in checkpoints next to the weights.
class TrainingEngine : public optim::Stateful {
 public:
  // Called after the weights are loaded. It may replace them and `state`.
  virtual void on_train_begin(RunState& /*state*/) {}
  // Advances `state` by one or more steps. If `should_stop` returns true, it returns nullopt and
  // leaves the weights and `state` at a step boundary.
  virtual std::optional<StepResult> run_step(RunState& state,
                                             const std::function<bool()>& should_stop) = 0;
  // Called after the last step, before the last checkpoint.
  virtual void on_train_end(const RunState& /*state*/) {}
  // Calls `callback` while the model has the run's global weights. In DiLoCo they differ from the
  // peer's local weights.
  virtual void run_with_global_weights(const std::function<void()>& callback) { callback(); }
};

// The arguments of a TrainingEngine's constructor. All but `state` outlive the engine. `model` is
// not yet allocated.
struct EngineContext {
  const ResolvedConfig& config;
  const distributed::DeviceMesh& mesh;
  models::Model& model;
  const data::Dataset& data;
  const RunState& state;
};
using EngineFactory = std::function<std::unique_ptr<TrainingEngine>(const EngineContext&)>;

// For a single process, or for ranks that run each step synchronously.
std::unique_ptr<TrainingEngine> make_synchronous_engine(const EngineContext& context);

}  // namespace tandem::train
