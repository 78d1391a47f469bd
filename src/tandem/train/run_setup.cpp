#include "tandem/train/run_setup.h"

#include "tandem/core/error.h"
#include "tandem/models/interchange.h"
#include "tandem/train/export.h"
#include "tandem/train/rank_consistency.h"
#include "tandem/train/reopen.h"
#include "tandem/train/resume.h"
#include "tandem/train/samples.h"

namespace tandem::train {
namespace {

runtime::DeviceConfig resolve_run_device(const Recipe& recipe,
                                         const distributed::DeviceMesh& mesh) {
  const runtime::DeviceConfig device_config = configure_device(recipe.train);
  validate_instruction_sets(recipe, device_config, mesh);
  return device_config;
}

std::optional<checkpoint::Checkpoint> find_checkpoint(checkpoint::Storage& storage,
                                                      StartMode start_mode,
                                                      const distributed::ProcessGroup& world) {
  if (start_mode == StartMode::kRestart) return std::nullopt;
  auto source_checkpoint = checkpoint::find_latest_checkpoint(storage, world);
  if (!source_checkpoint && storage.contains(io::Path(OutputDirectory::kModel) / "config.json")) {
    throw UserError(
        "{} contains a trained model but no checkpoint to resume; choose another output, or start "
        "over with --restart, which moves the previous run to a subdirectory",
        storage.get_location(""));
  }
  return source_checkpoint;
}

// The memory plan of the stage that needs more memory, and each stage's micro-batch config.
struct StagePlans {
  MemoryPlan plan;
  MicroBatchConfig first_stage, main_stage;
};

StagePlans plan_stages(const Recipe& recipe, const models::Model& model,
                       const runtime::DeviceConfig& device_config,
                       const std::optional<RunState>& previous_state,
                       const distributed::DeviceMesh& mesh) {
  const bool has_first_stage =
      recipe.first_stage.fraction > 0 && (!previous_state || previous_state->is_in_first_stage());
  std::optional<MicroBatchConfig> previous_config;
  if (previous_state)
    previous_config = previous_state->is_in_first_stage() ? previous_state->main_micro_batch_config
                                                          : previous_state->micro_batch_config;
  const MemoryPlan main = plan_memory(recipe, model, device_config, previous_config, mesh);
  if (!has_first_stage) return {main, main.micro_batch_config, main.micro_batch_config};

  if (const int64_t max_sequence_length = model.dimensions().context;
      recipe.first_stage.sequence_length > max_sequence_length) {
    recipe.throw_config_error(std::format(
        "first_stage.length is {}, but the model's maximum sequence length is {}; lower it",
        *recipe.first_stage.sequence_length, max_sequence_length));
  }
  if (previous_state) previous_config = previous_state->micro_batch_config;
  const Stage stage = get_stages(recipe).first;
  Recipe first_stage_recipe = recipe;
  first_stage_recipe.train.batch_size = stage.batch_size;
  first_stage_recipe.data.length = stage.sequence_length;
  const MemoryPlan first =
      plan_memory(first_stage_recipe, model, device_config, previous_config, mesh);
  return {first.peak_bytes > main.peak_bytes ? first : main, first.micro_batch_config,
          main.micro_batch_config};
}

void resolve_micro_batch_config(Recipe& recipe, RunState& state, const StagePlans& plans) {
  state.micro_batch_config = state.is_in_first_stage() ? plans.first_stage : plans.main_stage;
  state.main_micro_batch_config = plans.main_stage;
  // The stages may need different values, so the recipe is left unchanged.
  if (recipe.first_stage.fraction > 0) return;
  recipe.train.micro_batch_size = plans.main_stage.micro_batch_size;
  recipe.train.recompute =
      plans.main_stage.recompute ? TrainOptions::Recompute::kOn : TrainOptions::Recompute::kOff;
}

}  // namespace

RunSetup::RunSetup(Recipe recipe, StartMode start_mode, const distributed::DeviceMesh& mesh)
    : recipe_(std::move(recipe)),
      start_mode_(start_mode),
      mesh_(mesh),
      device_config_(resolve_run_device(recipe_, mesh)),
      output_directory_(recipe_.output, mesh.world) {
  open_source_checkpoint();
  open_model();
  open_data();
  const StagePlans plans =
      plan_stages(recipe_, *bundle_.model, device_config_, previous_state_, mesh_);
  memory_plan_ = plans.plan;
  validate_export_options(recipe_, *data_);
  recipe_.eval.interval = recipe_.eval.interval.value_or(recipe_.checkpoint.every);
  validator_.emplace(recipe_, data_->validation,
                     eval::EvalModel{*bundle_.model, *bundle_.tokenizer});
  resolve_initial_state();
  resolve_micro_batch_config(recipe_, initial_state_, plans);
  recipe_.train.precision = device_config_.precision;
  config_.emplace(resolve_config(recipe_, *bundle_.model, device_config_));
}

// A run's own checkpoint takes precedence over `start.from`, which may no longer exist.
void RunSetup::open_source_checkpoint() {
  source_checkpoint_ = find_checkpoint(storage(), start_mode_, mesh_.world);
  if (!source_checkpoint_ && !recipe_.start.from.empty()) {
    start_storage_ = checkpoint::open_storage(recipe_.start.from);
    source_checkpoint_ = checkpoint::open_checkpoint(*start_storage_);
  }
  if (!source_checkpoint_) return;
  source_state_ = decode_run_state(source_checkpoint_->state);
  if (!start_storage_) previous_state_ = source_state_;
  if (previous_state_ || !recipe_.start.resets("data"))
    adopt_stored_defaults(recipe_, source_state_->run_fingerprint);
}

void RunSetup::open_model() {
  RunBundle opened = open_run_bundle(recipe_, source_checkpoint_);
  bundle_ = std::move(opened.bundle);
  is_bundle_from_checkpoint_ = opened.is_from_checkpoint;
  bundle_.model->parameters().shard(mesh_.tensor);
  lora_.continue_stored_adapter();
}

void RunSetup::open_data() {
  // Fail before tokenizing a corpus. Records may still change the length, and so the plan.
  validate_sample_options(recipe_, bundle_);
  if (!previous_state_ && !data::reads_records(recipe_.data.objective))
    plan_stages(recipe_, *bundle_.model, device_config_, previous_state_, mesh_);
  data_ = prepare_data(recipe_, *bundle_.model, *bundle_.tokenizer, mesh_.world);
  lora_.train_untrained_tokens(data_->train.dataset);
}

void RunSetup::resolve_initial_state() {
  RunFingerprint fingerprint = compute_run_fingerprint(recipe_, bundle_, *data_, device_config_);
  if (is_bundle_from_checkpoint_)
    copy_config_fingerprint(source_state_->run_fingerprint, fingerprint);
  if (previous_state_) match_source_paths(recipe_, bundle_, *previous_state_);
  validate_rank_consistency(fingerprint, *data_, mesh_.world);
  const data::Dataset& dataset = data_->train.dataset;
  initial_state_ = previous_state_
                       ? make_resumed_state(recipe_, dataset, fingerprint, *previous_state_,
                                            start_mode_ == StartMode::kAllowChanges)
                       : make_initial_state(recipe_, dataset, fingerprint, source_state_);
  initial_state_.model_version =
      is_bundle_from_checkpoint_ ? source_state_->model_version : models::kModelVersion;
}

void RunSetup::load_weights(optim::Stateful& optimizer, RunState& state) {
  models::Model& model = *bundle_.model;
  if (source_checkpoint_) {
    const io::Repository repository(source_checkpoint_->directory);
    lora_.resolve_base(checkpoint::load_weights(model, repository, /*resume_adapter=*/true),
                       /*resumes=*/previous_state_.has_value());
    if (previous_state_ || !recipe_.start.resets("optimizer"))
      checkpoint::restore_optimizer(*source_checkpoint_, optimizer);
  } else if (bundle_.weights) {
    lora_.resolve_base(checkpoint::load_weights(model, *bundle_.weights, /*resume_adapter=*/true),
                       /*resumes=*/false);
    state.source_fingerprint = bundle_.weights->compute_fingerprint();
  } else {
    model.parameters().initialize(RandomKey(recipe_.train.seed) / "weights");
  }
  mesh_.world.barrier();
  (start_storage_ ? *start_storage_ : storage()).release_fetched();
}

checkpoint::LoraBase RunSetup::create_output_directory() {
  output_directory_.create(recipe_.to_redacted_yaml(), start_mode_ == StartMode::kRestart);
  return lora_.store_base(storage(), mesh_);
}

}  // namespace tandem::train
