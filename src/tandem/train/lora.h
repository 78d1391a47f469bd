// Selects the parameters that a LoRA run trains beyond those in its recipe, and the base model that
// its adapters reference.
#pragma once

#include "tandem/checkpoint/lora_base.h"
#include "tandem/train/model_bundle.h"
#include "tandem/train/state.h"

namespace tandem::train {

class LoraRun {
 public:
  // `source_checkpoint` is the checkpoint that the run starts from, if any. All three arguments
  // must outlive this object.
  LoraRun(const Recipe& recipe, ModelBundle& bundle,
          const std::optional<checkpoint::Checkpoint>& source_checkpoint);

  // Both may replace `bundle.model`, which must not be allocated yet, and do nothing without LoRA.
  // If the initial weights have an adapter of the recipe's rank, it supplies the options that the
  // recipe leaves unset.
  void continue_stored_adapter();
  // Makes the embedding and the head trainable if `data` uses tokens whose rows in them were never
  // trained. Returns whether it replaced the model.
  bool train_untrained_tokens(const data::Dataset& data);

  // Call after the weights are loaded and before the output directory changes. `equals_base` is the
  // result of checkpoint::load_weights, and `resumes` is whether `source_checkpoint` belongs to
  // this run.
  void resolve_base(bool equals_base, bool resumes);
  // Call once the run may write to `storage`. Collective: all ranks must call.
  checkpoint::LoraBase store_base(checkpoint::Storage& storage,
                                  const distributed::DeviceMesh& mesh) const;

 private:
  void recreate_model();
  std::optional<checkpoint::AdapterBase> find_source_base() const;

  const Recipe& recipe_;
  ModelBundle& bundle_;
  const std::optional<checkpoint::Checkpoint>& source_checkpoint_;
  models::LoraOptions options_;
  std::optional<checkpoint::AdapterBase> external_base_;
  std::string reusable_entry_;
};

}  // namespace tandem::train
