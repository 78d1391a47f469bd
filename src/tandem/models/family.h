// The registry of model families, and their mappings to Hugging Face state dicts.
#pragma once

#include <functional>
#include <map>

#include "tandem/data/objective.h"
#include "tandem/models/model.h"

namespace tandem::models {

class ImageAutoencoder;

using NamedTensors = std::map<std::string, Tensor>;

// Maps a parameter, or one of its fused parts, to state-dict keys.
struct WeightMapping {
  // This mapping's part of a tensor that has the parameter's shape.
  Tensor get_part(const Tensor& tensor) const {
    return tensor.chunk(parameter->spec().fused_count)[part];
  }

  Parameter* parameter;
  int64_t part = 0;
  // The first name is used for saving. A file must contain at least one, unless `optional` is set.
  std::vector<std::string> names;
  bool transposed = false;
  bool has_vocab_dimension = false;
  bool optional = false;
  // The tensors stored under `names` may differ, and the last one is used.
  bool last_name_wins = false;
  // Optional: a key that transformers requires but never reads. It is saved as a copy.
  std::string unused_copy_name;
};

// Maps each parameter's name by applying the regex replacements in `rules` in order. `{q,k,v}` in
// the result expands to the names of its fused parts. `aliases` lists additional keys by parameter
// name.
std::vector<WeightMapping> map_weight_names(
    Model& model, const std::vector<std::pair<std::string, std::string>>& rules,
    const std::map<std::string, Strings>& aliases = {});

struct Family {
  std::string model_type;                   // in config.json
  std::string architecture;                 // transformers' class, if it has one
  std::vector<data::Objective> objectives;  // the default first
  Strings dropout_keys;
  std::unique_ptr<Model> (*create)(const Config& config);
  std::vector<WeightMapping> (*stored_names)(Model& model) = [](Model& model) {
    return map_weight_names(model, {});
  };
  // A regex for stored tensors that are not parameters, such as mask buffers.
  std::string ignored_names;

  bool overflows_fp16 = false;
  // Optional: resolves the config entries that depend on the weights, which `weights` loads.
  // `weights` is empty for random initialization.
  void (*resolve_config)(Config& config, const std::function<NamedTensors()>& weights) = nullptr;
  // Optional: converts a trained model to an equivalent one that more programs can load. `weights`
  // may contain only some of the tensor-parallel tensors.
  void (*simplify_for_export)(Config& config, NamedTensors& weights) = nullptr;
  // Maps an alias of a config key, which takes precedence, to the canonical key.
  std::map<std::string, std::string> config_aliases;
  // Optional: before `model.set` is applied, adjusts the entries that would shadow it.
  void (*prepare_overrides)(Config& config, const nlohmann::json& overrides) = nullptr;
  // Optional: before a config is written, sets the entries for which transformers has other
  // defaults, or none.
  void (*make_defaults_explicit)(Config& config) = nullptr;
  // Optional: throws UserError for a config that Tandem can train, but transformers cannot load.
  void (*validate_exportable)(const Config& config) = nullptr;
  // For an ImageGenerator: sets the config entries that depend on its image tokenizer.
  void (*match_image_tokenizer)(Config& config, const ImageAutoencoder& tokenizer) = nullptr;
};

// For Family::create.
template <typename T>
std::unique_ptr<Model> make(const Config& config) {
  return std::make_unique<T>(config);
}

// Registers a custom family; call it before any command runs. It replaces a family with the same
// `model_type`.
void register_family(Family family);

// Throws UserError if `model_type` is not registered.
const Family& find_family(const Config& config);

std::unique_ptr<Model> create_model(const Config& config);

// Throws UserError if the model does not support the precision.
void validate_precision(const Model& model, const runtime::DeviceConfig& device_config);

}  // namespace tandem::models
