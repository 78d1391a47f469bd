#include "tandem/checkpoint/adapter.h"

#include <cmath>
#include <ranges>

#include "tandem/checkpoint/load_model.h"
#include "tandem/checkpoint/manifest.h"
#include "tandem/core/error.h"
#include "tandem/tokenizer/tokenizer.h"

namespace tandem::checkpoint {
namespace {

using at::Tensor;

bool erase_substring(std::string& name, std::string_view substring) {
  const size_t position = name.find(substring);
  if (position != std::string::npos) name.erase(position, substring.size());
  return position != std::string::npos;
}

// Undefined if absent. GPT-2's files may omit the first component of a name.
Tensor find_weight(const TensorMap& tensors, const std::string& name) {
  for (const std::string& candidate : {name, name.substr(name.find('.') + 1)}) {
    if (const auto found = tensors.find(candidate); found != tensors.end()) return found->second;
  }
  return {};
}

io::Repository open_base(const AdapterBase& base, const io::Repository& adapter) {
  const io::Path path = io::expand_home(base.name);
  if (is_directory(path)) return io::Repository(base.name);
  // A run's adapter still finds the base that the run stored after the run has moved.
  const io::Path sibling =
      io::expand_home(adapter.name()) / ".." / path.parent_path().filename() / path.filename();
  if (exists(sibling / kBaseManifestFile)) return io::Repository(sibling);
  return io::Repository(base.revision.empty() ? base.name : base.name + '@' + base.revision);
}

void validate_plain_lora(const models::Config& config) {
  if (config.get_string("peft_type", "") != "LORA")
    config.throw_config_error("peft_type", "Tandem implements LORA");
  for (const char* key :
       {"rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens", "use_dora",
        "lora_bias", "use_qalora", "use_bdlora", "trainable_token_indices", "target_parameters",
        "arrow_config", "kasa_config"}) {
    if (config.has(key) && !config.values()[key].empty() && config.values()[key] != false) {
      config.throw_config_error(key,
                                "Tandem does not implement that; merge this adapter with PEFT");
    }
  }
  // The other initializations also change the base model.
  if (const auto method = config.values().value("init_lora_weights", nlohmann::json());
      method.is_string() && method != "gaussian" && method != "eva" && method != "orthogonal") {
    config.throw_config_error("init_lora_weights", "merge this adapter with PEFT");
  }
}

}  // namespace

AdapterBase AdapterBase::from_name(const std::string& name) {
  if (const io::Path path = io::expand_home(name); exists(path)) return {absolute(path)};
  const size_t at_offset = name.find('@');
  return {name.substr(0, at_offset),
          at_offset == std::string::npos ? "" : name.substr(at_offset + 1)};
}

std::optional<AdapterBase> read_adapter_base(const io::Repository& repository) {
  const auto file = repository.find(kAdapterConfig);
  if (!file) return std::nullopt;
  const models::Config config = read_config(*file);
  AdapterBase base{config.get_string("base_model_name_or_path", ""),
                   config.get_string("revision", "")};
  return base.name.empty() ? std::nullopt : std::optional(base);
}

io::Repository get_base_repository(const io::Repository& repository) {
  if (const auto directory = find_base_directory(repository)) return io::Repository(*directory);
  const bool has_config = repository.find(kConfigFile).has_value();
  const auto file = repository.find(kAdapterConfig);
  if (!file || (has_config && has_weights(repository))) return repository;
  if (const auto base = read_adapter_base(repository)) return open_base(*base, repository);
  read_config(*file).throw_config_error("base_model_name_or_path",
                                        "it must name the adapter's model");
}

io::Repository get_tokenizer_repository(const io::Repository& repository) {
  return tokenizer::has_tokenizer(repository) ? repository : get_base_repository(repository);
}

// The names that the embedding and the head have when they are separate.
struct StoredAdapter::EmbeddingNames {
  explicit EmbeddingNames(models::Config config) {
    const auto base = models::create_model(config);
    is_tied = base->head().weight != nullptr && base->head().weight->name() == "tokens";
    has_encoder = base->dimensions().encoder.layers > 0;
    config.set("tie_word_embeddings", false);
    const auto untied = models::create_model(config);
    for (const models::WeightMapping& mapping : models::find_family(config).stored_names(*untied)) {
      if (mapping.parameter->name() == "tokens") embedding = mapping.names;
      if (mapping.parameter->name() == "head") head = mapping.names;
    }
  }

  Strings embedding, head;
  bool is_tied, has_encoder;
};

std::optional<StoredAdapter> StoredAdapter::read(const io::Repository& repository) {
  const auto file = repository.find(kAdapterConfig);
  if (!file) return std::nullopt;
  const models::Config config = read_config(*file);
  validate_plain_lora(config);
  StoredAdapter adapter;
  adapter.source_ = repository.name();
  adapter.rank_ = config.size("r", 8);
  adapter.scale_ =
      config.get_positive_double("lora_alpha", 8) /
      (config.get_bool("use_rslora", false) ? std::sqrt(adapter.rank_) : adapter.rank_);
  adapter.is_transposed_ = config.get_bool("fan_in_fan_out", false);
  for (const char* key : {"modules_to_save", "modules_to_tie"}) {
    for (const nlohmann::json& name : config.values().value(key, nlohmann::json())) {
      if (name.is_string()) adapter.modules_to_save_.push_back(name);
    }
  }
  const auto pickle_file =
      repository.find(kAdapterWeights) ? std::nullopt : repository.find("adapter_model.bin");
  for (const auto& [name, tensor] : pickle_file
                                        ? read_torch_file(*pickle_file)
                                        : read_safetensors(repository.get(kAdapterWeights))) {
    adapter.add_tensor(name, tensor);
  }
  for (const auto& [name, update] : adapter.updates_) {
    const auto& [down, up] = update;
    if (down.defined() && up.defined() && down.size(0) == up.size(1)) continue;
    throw UserError("{}: the adapter of {:.200} needs lora_A and lora_B of equal rank",
                    adapter.source_, name);
  }
  if (adapter.is_merged_into(repository)) return std::nullopt;
  return adapter;
}

void StoredAdapter::add_tensor(std::string name, const Tensor& tensor) {
  erase_substring(name, kAdapterTensorPrefix);
  const bool is_matrix = tensor.dim() == 2;
  // An embedding is stored as [in, out], so its two factors swap roles.
  if (is_matrix && erase_substring(name, ".lora_A")) {
    updates_[name].down = tensor;
  } else if (is_matrix && erase_substring(name, ".lora_B")) {
    updates_[name].up = tensor;
  } else if (is_matrix && erase_substring(name, ".lora_embedding_A")) {
    updates_[name + ".weight"].up = tensor.t();
  } else if (is_matrix && erase_substring(name, ".lora_embedding_B")) {
    updates_[name + ".weight"].down = tensor.t();
  } else if (!name.contains(".original_module.")) {
    erase_substring(name, ".base_layer");
    erase_substring(name, ".modules_to_save");
    replacements_[name] = tensor;
  }
}

// Weights in an adapter's directory are either a copy of its base, or were saved there after
// merging.
bool StoredAdapter::is_merged_into(const io::Repository& repository) const {
  const auto base = read_adapter_base(repository);
  if (!base || !repository.find(kConfigFile) || !has_weights(repository)) return false;
  const TensorMap local_weights = read_weights(repository);
  TensorMap base_weights;
  try {
    const io::Repository base_repository = open_base(*base, repository);
    std::error_code ignored_error;
    if (!equivalent(base_repository.get(kConfigFile), repository.get(kConfigFile), ignored_error)) {
      base_weights = read_weights(base_repository);
    }
  } catch (const UserError&) {  // NOLINT(bugprone-empty-catch): the projection needs no base
  }
  // Without the base: the weights' component along the update is near 1 if merged, else near 0.
  double inner_product = 0, squared_norm = 0;
  for (const auto& [name, update] : updates_) {
    const Tensor weight = find_weight(local_weights, name),
                 base_weight = find_weight(base_weights, name);
    if (!weight.defined() || weight.dim() != 2) continue;
    if (base_weight.defined() && base_weight.sizes() == weight.sizes()) {
      if (!weight.equal(base_weight.to(weight.scalar_type()))) return true;
      continue;
    }
    const Tensor down = update.down.to(at::kFloat), up = update.up.to(at::kFloat).mul(scale_);
    const Tensor matrix = is_transposed_ ? weight.t() : weight;
    if (matrix.size(0) != up.size(0) || matrix.size(1) != down.size(1)) continue;
    inner_product += up.t().mm(matrix.to(at::kFloat)).mul(down).sum().item<double>();
    squared_norm += up.t().mm(up).mul(down.mm(down.t())).sum().item<double>();
  }
  return std::abs(inner_product) > 0.5 * squared_norm;
}

bool StoredAdapter::has_update(const Strings& names) const {
  return std::ranges::any_of(names, [&](const auto& name) { return updates_.contains(name); });
}

Tensor StoredAdapter::find_replacement(const Strings& names) const {
  for (const std::string& name : names) {
    if (replacements_.contains(name)) return replacements_.at(name);
  }
  return {};
}

bool StoredAdapter::is_copied(const Strings& names) const {
  for (const std::string& name : names) {
    for (const std::string& module : modules_to_save_) {
      if (replacements_.contains(name) && models::get_module_name(name).ends_with(module))
        return true;
    }
  }
  return false;
}

bool StoredAdapter::unties_embeddings(const EmbeddingNames& embedding_names) const {
  if (!embedding_names.is_tied) return false;
  if (has_update(embedding_names.embedding) || has_update(embedding_names.head)) return true;
  if (!is_copied(embedding_names.embedding) && !is_copied(embedding_names.head)) return false;
  const Tensor embedding = find_replacement(embedding_names.embedding),
               head = find_replacement(embedding_names.head);
  return !embedding.defined() || !head.defined() ||
         !embedding.equal(head.to(embedding.scalar_type()));
}

models::Config StoredAdapter::adapt_config(models::Config config) const {
  const EmbeddingNames embedding_names(config);
  if (embedding_names.has_encoder &&
      (has_update(embedding_names.embedding) || is_copied(embedding_names.embedding))) {
    throw UserError(
        "{}: the adapter separates the embeddings of the encoder and the decoder, which Tandem "
        "does not implement; merge it with PEFT",
        source_);
  }
  for (const Strings* names : {&embedding_names.embedding, &embedding_names.head}) {
    const Tensor embedding = find_replacement(*names);
    if (embedding.defined() && embedding.dim() == 2) config.set("vocab_size", embedding.size(0));
  }
  if (!unties_embeddings(embedding_names)) return config;
  // In T5 the scale defaults to the tie.
  if (embedding_names.has_encoder) {
    config.set("scale_decoder_outputs", config.get_bool("scale_decoder_outputs", true));
  }
  config.set("tie_word_embeddings", false);
  return config;
}

void StoredAdapter::replace_tensors(const models::Config& base_config, TensorMap& tensors) const {
  const EmbeddingNames embedding_names(base_config);
  if (unties_embeddings(embedding_names)) {
    Tensor tied_weight;
    for (const Strings* names : {&embedding_names.head, &embedding_names.embedding}) {
      for (const std::string& name : *names) {
        if (const auto node = tensors.extract(name)) tied_weight = node.mapped();
      }
    }
    for (const Strings* names : {&embedding_names.head, &embedding_names.embedding}) {
      const Tensor embedding = find_replacement(*names);
      if (embedding.defined() && !is_copied(*names)) tied_weight = embedding;
    }
    if (tied_weight.defined())
      tensors[embedding_names.embedding.at(0)] = tensors[embedding_names.head.at(0)] = tied_weight;
  }
  const auto model = models::create_model(adapt_config(base_config));
  TensorMap unknown_tensors = replacements_;
  for (const models::WeightMapping& mapping :
       models::find_family(base_config).stored_names(*model)) {
    const Tensor replacement = find_replacement(mapping.names);
    if (!replacement.defined()) continue;
    for (const std::string& name : mapping.names) {
      tensors.erase(name);
      unknown_tensors.erase(name);
    }
    tensors[mapping.names[0]] = replacement;
  }
  tensors.merge(unknown_tensors);  // for the loader to reject by name
}

models::LoraOptions StoredAdapter::get_lora_options(models::Model& model) const {
  models::LoraOptions options{.rank = rank_, .alpha = scale_ * rank_};
  for (const models::WeightMapping& mapping :
       models::find_family(model.config()).stored_names(model)) {
    const bool is_embedding = mapping.parameter->spec().is_embedding,
               is_updated = has_update(mapping.names);
    if (is_updated && !is_embedding) options.targets.push_back(mapping.names[0]);
    if ((is_updated && is_embedding) || replaces(mapping)) {
      options.train.push_back(mapping.names[0]);
    }
  }
  return options;
}

Tensor StoredAdapter::apply(const models::WeightMapping& mapping, const Tensor& matrix,
                            bool resume_adapter) {
  const bool is_frozen = mapping.parameter->frozen();
  if (is_frozen && replaces(mapping)) changes_frozen_weights_ = true;
  const auto name = std::ranges::find_if(
      mapping.names, [&](const auto& candidate) { return updates_.contains(candidate); });
  if (matrix.dim() != 2 || name == mapping.names.end()) return matrix;
  const Update update = updates_.extract(*name).mapped();
  const Tensor down = update.down.to(at::kFloat), up = update.up.to(at::kFloat);
  if (down.size(1) != matrix.size(1) || up.size(0) != matrix.size(0)) {
    throw UserError("{}: the adapter of {} does not fit its layer; is it for another model?",
                    source_, *name);
  }
  const auto& adapters = mapping.parameter->adapters;
  const ops::Adapter model_adapter = adapters.empty() ? ops::Adapter() : adapters[mapping.part];
  if (!resume_adapter || model_adapter.down == nullptr ||
      model_adapter.down->spec().shape[0] != down.size(0)) {
    changes_frozen_weights_ |= is_frozen;
    return matrix.to(at::kFloat).addmm(up, down, 1, scale_);
  }
  // With another lora.alpha, the product stays the same.
  const Tensor scaled_up = up.mul(static_cast<float>(scale_ / model_adapter.scale));
  for (const auto& [factor, full_tensor] :
       {std::pair(model_adapter.down, down), std::pair(model_adapter.up, scaled_up)}) {
    const Tensor shard = factor->get_shard(full_tensor, factor->group().rank());
    factor->write([&](const Tensor& destination) { destination.view(shard.sizes()).copy_(shard); });
  }
  return matrix;
}

void StoredAdapter::validate_all_updates_used() const {
  if (updates_.empty()) return;
  throw UserError("{}: the model has no weight {:.200} for the adapter; merge it with PEFT",
                  source_, updates_.begin()->first);
}

}  // namespace tandem::checkpoint
