#include "tandem/train/export.h"

#include <spdlog/spdlog.h>

#include "tandem/core/strings.h"
#include "tandem/train/output_directory.h"

namespace tandem::train {
namespace {

// Loads the best checkpoint if `checkpoint.export` selects it. Returns the step of the model's
// weights.
int64_t load_exported_step(const Recipe& recipe, models::Model& model, const RunState& state,
                           const checkpoint::Storage& storage,
                           const distributed::ProcessGroup& world) {
  using enum io::CheckpointChoice;
  const io::CheckpointChoice choice = recipe.checkpoint.export_choice;
  const bool exports_best = choice == kBest || (choice == kAuto && !state.is_finished());
  if (!exports_best || state.best_step.value_or(state.step) == state.step) return state.step;
  const int64_t best_step = state.best_step.value();
  const auto best = checkpoint::find_checkpoint_at_step(storage, best_step, world);
  if (!best) {
    spdlog::warn("the checkpoint of step {}, which validated best, no longer exists", best_step);
    return state.step;
  }
  checkpoint::load_weights(model, io::Repository(best->directory), /*resume_adapter=*/true);
  world.barrier();
  storage.release_fetched();
  return best_step;
}

}  // namespace

bool keeps_best_checkpoint(const Recipe& recipe) {
  using enum io::CheckpointChoice;
  const io::CheckpointChoice choice = recipe.checkpoint.export_choice;
  return recipe.checkpoint.keep_best || choice == kBest ||
         (choice == kAuto && recipe.eval.patience > 0);
}

void validate_export_options(const Recipe& recipe, const data::PreparedData& data) {
  if (recipe.checkpoint.export_choice != io::CheckpointChoice::kBest) return;
  if (!data.validation.empty() || recipe.eval.best_metric) return;
  recipe.throw_config_error(
      "checkpoint.export is best, which needs data.validation, data.holdout or eval.best");
}

void export_run(const Recipe& recipe, const ModelBundle& bundle, const RunState& state,
                const checkpoint::LoraBase& lora_base, checkpoint::Storage& storage,
                const distributed::DeviceMesh& mesh) {
  models::Model& model = *bundle.model;
  const int64_t step = load_exported_step(recipe, model, state, storage, mesh.world);
  const c10::ScalarType dtype =
      checkpoint::export_model(storage, OutputDirectory::kModel, model,
                               recipe.model.export_precision, *bundle.tokenizer, mesh);
  if (recipe.lora.rank > 0) {
    checkpoint::export_adapter(storage, OutputDirectory::kAdapter, model, lora_base.adapter_base,
                               *bundle.tokenizer, mesh);
    spdlog::info("the adapter is in {}, for the base {}",
                 storage.get_location(OutputDirectory::kAdapter), lora_base.adapter_base.name);
  }
  if (mesh.world.is_root()) {
    const nlohmann::json record = {{"step", step}, {"last_step", state.step}};
    io::write_file(storage.local_directory() / io::kExportRecordFile, record.dump() + "\n");
    storage.upload(io::kExportRecordFile);
  }
  const int64_t best_step = state.best_step.value_or(step);
  spdlog::info(
      "exported step {} as {}{}", step, checkpoint::get_dtype_name(dtype),
      step != state.step  ? ", which validated best; checkpoint.export=last exports the last"
      : step != best_step ? std::format("; checkpoint.export=best exports step {}", best_step)
                          : "");
  spdlog::info("the model is in {}; peak memory was {}",
               storage.get_location(OutputDirectory::kModel),
               format_bytes(mesh.world.all_reduce_max(runtime::get_peak_bytes(model.device()))));
}

}  // namespace tandem::train
