// Loads models from Hugging Face directories.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "tandem/checkpoint/adapter.h"
#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/io/repository.h"
#include "tandem/models/family.h"
#include "tandem/tokenizer/tokenizer.h"

namespace tandem::checkpoint {

models::Config read_config(const io::Path& file);
// Returns the config that matches a repository's weights and its adapter.
models::Config read_model_config(const io::Repository& repository);
// Returns the config as it is stored, without reading any weights.
models::Config read_stored_config(const io::Repository& repository);

// Pretrained weights: those of a repository, or of a single file that has no config.
class Weights {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): a repository is the usual case
  Weights(const io::Repository& repository)
      : name_(repository.name()), repository_(repository), base_(get_base_repository(repository)) {}
  static Weights from_file(const io::Path& file) { return Weights(file); }

  const std::string& name() const { return name_; }
  // Empty for a single file.
  const std::optional<io::Repository>& repository() const { return repository_; }
  // With any adapter's replacements, but without its low-rank updates.
  TensorMap read() const;
  std::optional<StoredAdapter> read_adapter() const;
  // For a checkpoint, the name of the dtype of the run's initial weights, as config.json spells it.
  std::string read_source_dtype() const;
  // The number of rows of the stored embedding. `model` must be of the same family.
  int64_t get_vocab_size(models::Model& model) const;
  // A hash of a sample of each tensor, which identifies the weights wherever they are stored.
  std::string compute_fingerprint() const;

 private:
  explicit Weights(const io::Path& file) : name_(file) {}

  std::string name_;
  std::optional<io::Repository> repository_, base_;
};

// Sets the config entries that are inferred from the weights. An empty `weights` means random
// initialization.
void complete_config(models::Config& config, const std::optional<Weights>& weights);

// Loads `weights` into an allocated model. If the model's vocabulary is larger, each new token's
// row is initialized to the mean of the stored rows. A stored adapter is merged into the weights,
// unless `resume_adapter` is set and the model has an adapter of the same rank. Returns whether the
// frozen parameters equal the stored tensors of the base.
bool load_weights(models::Model& model, const Weights& weights, bool resume_adapter = false);

// Like `load_weights`, for tensors with the model's vocabulary size. `source` identifies them in
// messages.
void load_tensors(models::Model& model, TensorMap tensors, const std::string& source);

constexpr auto kConfigFile = "config.json", kGenerationFile = "generation_config.json";
// The config of a checkpoint that is an adapter.
constexpr auto kPrivateConfigFile = "model_config.json";
constexpr auto kSourceDtypeKey = "source_dtype";
constexpr auto kImageTokenizerFile = "image_tokenizer.safetensors";
// Loads the repository's generation_config.json and image tokenizer weights into `model`.
void load_auxiliary_files(models::Model& model, const io::Repository& repository);

// Returns the name of a floating-point dtype in config.json.
std::string get_dtype_name(c10::ScalarType type);

// Loads a model for inference, sharded across the tensor-parallel `group`.
std::unique_ptr<models::Model> load_model(const io::Repository& repository,
                                          const runtime::DeviceConfig& device_config,
                                          const distributed::ProcessGroup& group = {});

// Throws UserError if `tokenizer` has more tokens than the model's vocabulary size.
void validate_tokenizer_size(const tokenizer::Tokenizer& tokenizer, const std::string& name,
                             const models::Model& model);

}  // namespace tandem::checkpoint
