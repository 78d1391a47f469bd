#include "tandem/core/phases.h"
#include "tandem/train/data_loader.h"
#include "tandem/train/engine.h"
#include "tandem/train/run_schedule.h"

namespace tandem::train {
namespace {

class SynchronousEngine final : public TrainingEngine {
 public:
  explicit SynchronousEngine(const EngineContext& context)
      : config_(context.config),
        data_loader_(config_, context.data, context.state, context.mesh.data),
        reducer_(make_gradient_reducer(config_.recipe, context.mesh, context.model.parameters())),
        step_(config_, context.model, get_sharding_config(config_.recipe, context.mesh)) {}

  std::optional<StepResult> run_step(RunState& state,
                                     const std::function<bool()>& should_stop) override {
    enter_phase(Phase::kData);
    const StepBatch batch = data_loader_.load_batch(state);
    auto result =
        step_.run(batch, *reducer_, compute_learning_rate(config_, state), state, should_stop);
    if (result) data_loader_.on_step_end(state);
    return result;
  }

  State get_state() const override { return step_.optimizer().get_state(); }
  void restore(const Reader& read) override { step_.optimizer().restore(read); }

 private:
  const ResolvedConfig& config_;
  DataLoader data_loader_;
  std::unique_ptr<GradientReducer> reducer_;
  TrainStep step_;
};

}  // namespace

std::unique_ptr<TrainingEngine> make_synchronous_engine(const EngineContext& context) {
  return std::make_unique<SynchronousEngine>(context);
}

}  // namespace tandem::train
