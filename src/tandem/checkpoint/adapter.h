// Reads LoRA adapters in PEFT's files.
#pragma once

#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/io/repository.h"
#include "tandem/models/lora.h"

namespace tandem::checkpoint {

constexpr auto kAdapterConfig = "adapter_config.json",
               kAdapterWeights = "adapter_model.safetensors";
// Precedes each tensor's name in an adapter's file.
constexpr std::string_view kAdapterTensorPrefix = "base_model.model.";

// The model that an adapter was made for, as adapter_config.json names it.
struct AdapterBase {
  // Splits a hub id at `@`, and makes a directory's path absolute.
  static AdapterBase from_name(const std::string& name);

  std::string name, revision;
};
// Empty if the repository has no adapter, or one that names no base.
std::optional<AdapterBase> read_adapter_base(const io::Repository& repository);

// Returns `repository`, unless it has an adapter and no other weights; then returns the adapter's
// base.
io::Repository get_base_repository(const io::Repository& repository);
io::Repository get_tokenizer_repository(const io::Repository& repository);

// Low-rank updates, and tensors that replace the base model's.
class StoredAdapter {
 public:
  // Empty if the repository has no adapter, or if its weights already have the adapter merged.
  // Throws UserError for variants of LoRA that are not implemented.
  static std::optional<StoredAdapter> read(const io::Repository& repository);

  // The base's config with the adapter's vocabulary size, and with an untied head if the adapter
  // changes the head and the embedding differently.
  models::Config adapt_config(models::Config base_config) const;
  // Turns the base's tensors into those of that config, still without the low-rank updates.
  void replace_tensors(const models::Config& base_config, TensorMap& tensors) const;

  // The options with which `model` continues to train all that the adapter changes.
  models::LoraOptions get_lora_options(models::Model& model) const;

  // Returns a stored `matrix`, [out, in], with its update merged. With `resume_adapter`, an update
  // of the same rank as the parameter's adapter initializes that adapter instead.
  at::Tensor apply(const models::WeightMapping& mapping, const at::Tensor& matrix,
                   bool resume_adapter);
  bool replaces(const models::WeightMapping& mapping) const {
    return find_replacement(mapping.names).defined();
  }
  // Whether `apply` has processed a frozen parameter that now differs from the base's.
  bool changes_frozen_weights() const { return changes_frozen_weights_; }
  // Throws UserError for updates that `apply` has not used.
  void validate_all_updates_used() const;

 private:
  struct Update {
    at::Tensor down, up;  // [rank, in] and [out, rank]
  };
  struct EmbeddingNames;

  void add_tensor(std::string name, const at::Tensor& tensor);
  bool is_merged_into(const io::Repository& repository) const;
  // These look up a weight by any of its `names`.
  bool has_update(const Strings& names) const;
  at::Tensor find_replacement(const Strings& names) const;
  // Whether PEFT makes a separate copy of the weight's module, which unties the weight.
  bool is_copied(const Strings& names) const;
  bool unties_embeddings(const EmbeddingNames& embedding_names) const;

  std::string source_;
  std::map<std::string, Update> updates_;  // by the weight's name
  TensorMap replacements_;
  Strings modules_to_save_;
  int64_t rank_ = 0;
  double scale_ = 0;
  bool is_transposed_ = false, changes_frozen_weights_ = false;
};

}  // namespace tandem::checkpoint
