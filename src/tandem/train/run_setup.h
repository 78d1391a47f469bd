#pragma once

#include "tandem/train/config/resolved_config.h"
#include "tandem/train/lora.h"
#include "tandem/train/output_directory.h"
#include "tandem/train/validator.h"

namespace tandem::train {

// How to treat a previous run in the output directory.
enum class StartMode {
  kResume,        // throw if the run's fingerprint has changed
  kAllowChanges,  // resume from its checkpoint anyway
  kRestart,       // move it to a `previous-N` subdirectory
};

// Turns a recipe into a run: finds its checkpoint, opens the model and the data, plans the memory,
// and resolves every `auto` value. Collective: all ranks must make each call.
class RunSetup {
 public:
  // Throws UserError for a run that cannot start. It allocates no weights, and leaves the output
  // directory as it is.
  RunSetup(Recipe recipe, StartMode start_mode, const distributed::DeviceMesh& mesh);
  RunSetup(const RunSetup&) = delete;
  RunSetup& operator=(const RunSetup&) = delete;

  // Loads or initializes the allocated model, and restores `optimizer` from the checkpoint.
  void load_weights(optim::Stateful& optimizer, RunState& state);
  // Call last, since this is the first change to the output directory.
  checkpoint::LoraBase create_output_directory();

  const ResolvedConfig& config() const { return *config_; }
  const distributed::DeviceMesh& mesh() const { return mesh_; }
  const ModelBundle& bundle() const { return bundle_; }
  const data::PreparedData& data() const { return *data_; }
  const Validator& validator() const { return *validator_; }
  // Of the stage that needs more memory.
  const MemoryPlan& memory_plan() const { return memory_plan_; }
  const RunState& initial_state() const { return initial_state_; }
  checkpoint::Storage& storage() const { return output_directory_.storage(); }

 private:
  void open_source_checkpoint();
  void open_model();
  void open_data();
  void resolve_initial_state();

  Recipe recipe_;
  StartMode start_mode_;
  distributed::DeviceMesh mesh_;
  runtime::DeviceConfig device_config_;
  OutputDirectory output_directory_;

  // The run's own latest checkpoint, or else that of `start.from`, which is in `start_storage_`.
  std::unique_ptr<checkpoint::Storage> start_storage_;
  std::optional<checkpoint::Checkpoint> source_checkpoint_;
  // The state of `source_checkpoint_`. Only the run's own is also in `previous_state_`.
  std::optional<RunState> source_state_, previous_state_;

  ModelBundle bundle_;
  bool is_bundle_from_checkpoint_ = false;
  LoraRun lora_{recipe_, bundle_, source_checkpoint_};
  std::optional<data::PreparedData> data_;
  std::optional<Validator> validator_;
  MemoryPlan memory_plan_{};
  RunState initial_state_;
  std::optional<const ResolvedConfig> config_;
};

}  // namespace tandem::train
