// Saves models as Hugging Face directories. Collective: all ranks must make each call.
#pragma once

#include "tandem/checkpoint/load_model.h"
#include "tandem/checkpoint/manifest.h"
#include "tandem/checkpoint/storage.h"

namespace tandem::checkpoint {

// The low-rank factors, and the weights that are fully trained along with them.
struct AdapterFiles {
  nlohmann::json config;  // null if the model has no adapter
  LazyTensorMap tensors;
};

// One rank's part of a model's directory.
struct ModelFiles {
  models::Config config;
  // Empty to write none. Without config.json, no program mistakes the directory for a model.
  std::string config_file = kConfigFile;
  nlohmann::json generation_config;
  LazyTensorMap tensors;  // unsharded, as in a Hugging Face file; may refer to the model
  std::set<std::string> frozen_names;  // the names of the tensors that never change
  nlohmann::json index;                // of all ranks' files; null for a single process
  TensorMap image_tokenizer_weights;
  AdapterFiles adapter;
};

// The exact weights. For a model with adapters, only what is trained, as an adapter for `base`.
ModelFiles gather_checkpoint(models::Model& model, const distributed::DeviceMesh& mesh = {},
                             const AdapterBase& base = {});

// The weights without adapters. Each has the source's dtype, unless it is frozen and would change.
ModelFiles gather_base(models::Model& model, const distributed::DeviceMesh& mesh);

// "model.safetensors", or "model-00002-of-00008.safetensors" for the second of eight ranks.
std::string get_shard_file_name(const std::string& stem, const distributed::ProcessGroup& world);

// Writes `files` and adds them to `staging`, except any named `marker_file`. Rank 0 also writes the
// config, tokenizer and other unsharded files.
Checksums write_model(StagingDirectory& staging, const ModelFiles& files,
                      const tokenizer::Tokenizer& tokenizer, const distributed::ProcessGroup& world,
                      const std::string& marker_file);

// The union of all ranks' checksums.
Checksums gather_checksums(const Checksums& local_checksums,
                           const distributed::ProcessGroup& world);

// Writes a directory that appears only when it is complete, with adapters merged and the model
// simplified if it can be. kAuto is the source's dtype if that rounds no weight, and otherwise
// float32. If the directory exists, each of the model's files is replaced atomically, and other
// files stay. Returns the dtype.
c10::ScalarType export_model(Storage& storage, const io::Path& entry, models::Model& model,
                             runtime::Precision precision, const tokenizer::Tokenizer& tokenizer,
                             const distributed::DeviceMesh& mesh = {});

// Like `export_model`, but writes only the adapter, the tokenizer and the generation settings.
void export_adapter(Storage& storage, const io::Path& entry, models::Model& model,
                    const AdapterBase& base, const tokenizer::Tokenizer& tokenizer,
                    const distributed::DeviceMesh& mesh);

}  // namespace tandem::checkpoint
