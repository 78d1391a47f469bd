#include "tandem/checkpoint/load_model.h"

#include <ATen/ops/equal.h>
#include <spdlog/spdlog.h>
#include <sys/mman.h>
#include <unistd.h>

#include <regex>

#include "tandem/checkpoint/manifest.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/io/hash.h"
#include "tandem/io/progress_counter.h"
#include "tandem/models/image_model.h"
#include "tandem/models/interchange.h"

namespace tandem::checkpoint {
namespace {

using at::Tensor;

std::vector<models::WeightMapping> get_model_weight_mappings(models::Model& model) {
  return models::find_family(model.config()).stored_names(model);
}

// Removes and returns a parameter's tensor, which `tensors` may have under any of its names.
Tensor extract_tensor(TensorMap& tensors, const models::WeightMapping& mapping,
                      const std::string& source) {
  Tensor found;
  for (const std::string& name : mapping.names) {
    const auto node = tensors.extract(name);
    if (node.empty()) continue;
    if (found.defined() && !mapping.last_name_wins &&
        !at::equal(found, node.mapped().to(found.scalar_type()))) {
      throw UserError(
          "{}: {} differs from {}, but config.json ties them; set tie_word_embeddings to false",
          source, name, mapping.names[0]);
    }
    found = node.mapped();
  }
  if (!found.defined() && !mapping.optional) {
    throw UserError("{}: the weights have no tensor {}; do they belong to this config.json?",
                    source, mapping.names[0]);
  }
  return found;
}

// Copies this rank's shard of a parameter, or of one of its fused matrices, from `full_tensor`.
void copy_shard(const models::WeightMapping& mapping, const Tensor& full_tensor,
                const Tensor& destination) {
  const ops::Parameter& parameter = *mapping.parameter;
  const Tensor master = mapping.get_part(destination);
  if (!mapping.has_vocab_dimension) {
    const Tensor shard = parameter.get_shard(full_tensor, parameter.group().rank());
    master.view(shard.sizes()).copy_(shard);
    return;
  }
  const Tensor stored_rows =
      full_tensor.slice(0, parameter.get_shard_range().begin, parameter.get_shard_range().end);
  master.slice(0, 0, stored_rows.size(0)).copy_(stored_rows);
  if (stored_rows.size(0) < master.size(0)) {
    master.slice(0, stored_rows.size(0)).copy_(full_tensor.mean(0, /*keepdim=*/false, at::kFloat));
  }
}

// Returns the tensor in the parameter's layout, [out, in]. Undefined if it is optional and absent.
Tensor extract_validated_tensor(TensorMap& tensors, const models::WeightMapping& mapping,
                                int64_t stored_vocab_size, const std::string& source) {
  Tensor values = extract_tensor(tensors, mapping, source);
  if (!values.defined()) return values;
  std::vector<int64_t> shape = mapping.parameter->spec().shape;
  shape[0] = mapping.has_vocab_dimension ? std::min(shape[0], stored_vocab_size)
                                         : shape[0] / mapping.parameter->spec().fused_count;
  if (mapping.transposed) std::swap(shape[0], shape[1]);
  if (values.sizes() != shape || !values.is_floating_point()) {
    throw UserError("{}: {} is {}, but config.json requires floating-point {}", source,
                    mapping.names[0], c10::str(values.dtype(), " ", values.sizes()),
                    c10::str(at::IntArrayRef(shape)));
  }
  return mapping.transposed ? values.t() : values;
}

// Evicts the mapped file's pages, which would otherwise double the memory of frozen weights. No
// content is lost.
void page_out(const Tensor& mapped) {
  const auto page = static_cast<uintptr_t>(::getpagesize()),
             start = reinterpret_cast<uintptr_t>(mapped.data_ptr());
  ::madvise(static_cast<char*>(mapped.data_ptr()) - start % page, mapped.nbytes() + start % page,
            MADV_PAGEOUT);
}

// Returns whether the frozen parameters equal `tensors`.
bool load_parameters(models::Model& model, TensorMap tensors, int64_t stored_vocab_size,
                     const std::string& source, std::optional<StoredAdapter> adapter = std::nullopt,
                     bool resume_adapter = false) {
  for (ops::Parameter& parameter : model.parameters()) {
    if (parameter.is_adapter) parameter.initialize(RandomKey());
  }
  Strings missing_names;
  int64_t max_numel = 0;
  bool grows_frozen_embedding = false;
  const std::vector<models::WeightMapping> mappings = get_model_weight_mappings(model);
  for (auto first = mappings.begin(); first != mappings.end();
       first += first->parameter->spec().fused_count) {
    std::vector<std::pair<const models::WeightMapping*, Tensor>> parts;
    for (const models::WeightMapping& mapping :
         std::span(first, first->parameter->spec().fused_count)) {
      const Tensor values = extract_validated_tensor(tensors, mapping, stored_vocab_size, source);
      if (values.defined()) parts.emplace_back(&mapping, values);
    }
    if (parts.empty()) {
      first->parameter->initialize(RandomKey());
      missing_names.push_back(first->names[0]);
      continue;
    }
    grows_frozen_embedding |= first->has_vocab_dimension && first->parameter->frozen() &&
                              first->parameter->spec().shape[0] > stored_vocab_size;
    io::report_progress();
    first->parameter->write([&](const Tensor& destination) {
      for (const auto& [mapping, values] : parts) {
        copy_shard(*mapping, adapter ? adapter->apply(*mapping, values, resume_adapter) : values,
                   destination);
        if (mapping->parameter->frozen() && model.parameters().gradient().defined() &&
            values.nbytes() >= 1 << 20)
          page_out(values);
        // An adapter's copy of a weight may have a wider dtype than the base.
        if (adapter && adapter->replaces(*mapping)) continue;
        if (values.numel() > std::exchange(max_numel, std::max(max_numel, values.numel()))) {
          model.source_dtype = values.element_size() == 2 ? values.scalar_type() : at::kFloat;
        }
      }
    });
  }
  if (adapter) adapter->validate_all_updates_used();
  const std::regex ignored_pattern(models::find_family(model.config()).ignored_names);
  constexpr size_t kMaxNameLength = 256;  // std::regex recurses once for each character
  for (const auto& [name, unused] : tensors) {
    if (name.size() <= kMaxNameLength && std::regex_match(name, ignored_pattern)) continue;
    throw UserError("{}: the model in config.json has no parameter for the tensor {}", source,
                    name.substr(0, kMaxNameLength));
  }
  if (!missing_names.empty()) {
    spdlog::warn("{} lacks {}, which are newly initialized", source, join(missing_names));
  }
  return missing_names.empty() && !grows_frozen_embedding &&
         !(adapter && adapter->changes_frozen_weights());
}

// The config before any adapter changes it.
models::Config read_base_config(const io::Repository& repository) {
  models::Config config = read_stored_config(repository);
  if (const auto infer_config = models::find_family(config).resolve_config) {
    infer_config(config, [&] { return read_weights(get_base_repository(repository)); });
  }
  return config;
}

}  // namespace

std::string get_dtype_name(c10::ScalarType type) {
  if (type == at::kBFloat16) return "bfloat16";
  return type == at::kHalf ? "float16" : "float32";
}

models::Config read_config(const io::Path& file) { return {io::read_json(file), file.string()}; }

models::Config read_stored_config(const io::Repository& repository) {
  const nlohmann::json manifest = read_manifest(repository);
  if (manifest.is_null()) return read_config(get_base_repository(repository).get(kConfigFile));
  models::Config config =
      read_config(repository.get(manifest.contains("base") ? kPrivateConfigFile : kConfigFile));
  if (!manifest.contains("/state/model_version"_json_pointer)) models::upgrade_config(config);
  return config;
}

models::Config read_model_config(const io::Repository& repository) {
  const models::Config config = read_base_config(repository);
  const auto adapter = StoredAdapter::read(repository);
  return adapter ? adapter->adapt_config(config) : config;
}

void complete_config(models::Config& config, const std::optional<Weights>& weights) {
  const auto infer_config = models::find_family(config).resolve_config;
  if (infer_config == nullptr) return;
  weights ? infer_config(config, [&] { return weights->read(); }) : infer_config(config, nullptr);
}

TensorMap Weights::read() const {
  if (!repository_) {
    const io::Path file = name_;
    return file.extension() == ".safetensors" ? read_safetensors(file) : read_torch_file(file);
  }
  TensorMap tensors = read_weights(base_.value());
  if (const auto stored_adapter = read_adapter())
    stored_adapter->replace_tensors(read_base_config(*repository_), tensors);
  return tensors;
}

std::string Weights::compute_fingerprint() const {
  constexpr int64_t kSampleSize = 256;
  TensorMap tensors = read();
  if (const auto file = repository_ ? repository_->find(kAdapterWeights) : std::nullopt) {
    tensors.merge(read_safetensors(*file));
  }
  io::Hash hash;
  for (const auto& [name, tensor] : tensors) {
    const int64_t middle = tensor.numel() / 2;
    const Tensor sample = tensor.flatten().slice(0, middle, middle + kSampleSize).contiguous();
    hash.add(name).add({static_cast<const char*>(sample.const_data_ptr()), sample.nbytes()});
  }
  return hash.to_hex();
}

std::optional<StoredAdapter> Weights::read_adapter() const {
  return repository_ ? StoredAdapter::read(*repository_) : std::nullopt;
}

std::string Weights::read_source_dtype() const {
  if (!repository_) return "";
  return read_stored_config(*repository_).get_string(kSourceDtypeKey, "");
}

int64_t Weights::get_vocab_size(models::Model& model) const {
  if (repository_) {
    const models::Config config = read_stored_config(*repository_);
    const auto stored_adapter = read_adapter();
    // The model's own config may replace entries that Tandem rejects in the stored one.
    models::Config resized = model.config();
    resized.set("vocab_size", (stored_adapter ? stored_adapter->adapt_config(config) : config)
                                  .values()
                                  .value("vocab_size", nlohmann::json()));
    return models::create_model(resized)->dimensions().vocabulary;
  }
  TensorMap tensors = read();
  const auto mappings = get_model_weight_mappings(model);
  const Tensor embedding = extract_tensor(
      tensors, *std::ranges::find_if(mappings, &models::WeightMapping::has_vocab_dimension), name_);
  return embedding.dim() > 0 ? embedding.size(0) : 0;
}

bool load_weights(models::Model& model, const Weights& weights, bool resume_adapter) {
  const int64_t stored_vocab_size = weights.get_vocab_size(model);
  const bool equals_base = load_parameters(model, weights.read(), stored_vocab_size, weights.name(),
                                           weights.read_adapter(), resume_adapter);
  const std::string source_dtype = weights.read_source_dtype();
  for (const c10::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf}) {
    if (source_dtype == get_dtype_name(type)) model.source_dtype = type;
  }
  return equals_base;
}

void load_tensors(models::Model& model, TensorMap tensors, const std::string& source) {
  load_parameters(model, std::move(tensors), model.dimensions().vocabulary, source);
}

void load_auxiliary_files(models::Model& model, const io::Repository& repository) {
  auto generation_file = repository.find(kGenerationFile);
  if (!generation_file) generation_file = get_base_repository(repository).find(kGenerationFile);
  if (const auto& file = generation_file) {
    model.generation_config = io::read_json(*file);
    if (!model.generation_config.is_object())
      throw UserError("{} must contain a JSON object", file->string());
  }
  auto* generator = dynamic_cast<models::ImageGenerator*>(&model);
  if (generator == nullptr || !model.config().values().contains("image_tokenizer")) return;
  if (const auto file = repository.find(kImageTokenizerFile))
    generator->image_tokenizer_weights = read_safetensors(*file);
}

std::unique_ptr<models::Model> load_model(const io::Repository& repository,
                                          const runtime::DeviceConfig& device_config,
                                          const distributed::ProcessGroup& group) {
  auto model = models::create_model(read_model_config(repository));
  model->parameters().shard(group);
  const int64_t parameter_count = model->parameters().local_parameter_count();
  const bool needs_master_weights = !model->supports_frozen_weights();
  for (ops::Parameter* parameter : model->parameters().get_all()) {
    if (!needs_master_weights) model->parameters().freeze(*parameter);
  }
  const double required_bytes =
      1.0 * parameter_count *
      (needs_master_weights ? runtime::get_bytes_per_parameter(device_config)
                            : c10::elementSize(device_config.get_dtype()));
  if (const int64_t free_bytes = runtime::get_available_bytes(device_config.device);
      required_bytes > free_bytes) {
    throw UserError("{}: its {} parameters need {}, but only {} is free", repository.name(),
                    format_integer(parameter_count), format_bytes(required_bytes),
                    format_bytes(free_bytes));
  }
  model->parameters().allocate(device_config, /*gradients=*/false);
  load_weights(*model, repository);
  load_auxiliary_files(*model, repository);
  return model;
}

void validate_tokenizer_size(const tokenizer::Tokenizer& tokenizer, const std::string& name,
                             const models::Model& model) {
  if (tokenizer.size() <= model.dimensions().vocabulary) return;
  throw UserError(
      "the tokenizer {} has {} tokens, but the model's vocab_size is {}; use the model's own "
      "tokenizer, or a config.json with a larger vocab_size",
      name, tokenizer.size(), model.dimensions().vocabulary);
}

}  // namespace tandem::checkpoint
