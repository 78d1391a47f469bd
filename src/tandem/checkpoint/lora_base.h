// The frozen weights of a LoRA run, stored once for all its checkpoints.
#pragma once

#include "tandem/checkpoint/save_model.h"

namespace tandem::checkpoint {

// In a run's directory. Each base is a subdirectory of it.
constexpr auto kLoraBaseDirectory = "lora-base";

struct LoraBase {
  std::string entry;  // in the run's storage; empty for a run without LoRA
  // What the run's adapters name as their base.
  AdapterBase adapter_base;
};

// Stores the model's frozen weights, unless `reusable_entry` has them. `external_base` is a model
// with the same weights and config, if there is one. Only without it does the stored base get a
// config.json, which lets other programs load it. Collective: all ranks must call.
LoraBase store_lora_base(Storage& storage, models::Model& model,
                         const tokenizer::Tokenizer& tokenizer,
                         const std::optional<AdapterBase>& external_base,
                         const std::string& reusable_entry, const distributed::DeviceMesh& mesh);

}  // namespace tandem::checkpoint
