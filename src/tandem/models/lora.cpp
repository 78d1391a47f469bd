#include "tandem/models/lora.h"

#include <fnmatch.h>

#include <cmath>

#include "tandem/core/error.h"

namespace tandem::models {
namespace {

using WeightMappings = std::vector<WeightMapping>;

// A pattern may omit dot-separated components at either end of a name.
bool matches(const std::string& pattern, const WeightMapping& mapping) {
  return std::ranges::any_of(mapping.names, [&](const std::string& name) {
    return ::fnmatch(("*." + pattern + ".*").c_str(), ('.' + name + '.').c_str(), 0) == 0;
  });
}

std::set<const WeightMapping*> select_matching(const Strings& patterns,
                                               const WeightMappings& mappings,
                                               std::string_view option) {
  std::set<const WeightMapping*> selected;
  for (const std::string& pattern : patterns) {
    const auto is_match = [&](const WeightMapping& mapping) { return matches(pattern, mapping); };
    if (std::ranges::none_of(mappings, is_match)) {
      throw UserError(
          "{} contains '{}', which matches no weight that it applies to; they have names like {}",
          option, pattern, mappings[mappings.size() / 2].names[0]);
    }
    for (const WeightMapping& mapping : mappings) {
      if (is_match(mapping)) selected.insert(&mapping);
    }
  }
  return selected;
}

void add_adapter(Model& model, const WeightMapping& mapping, const LoraOptions& lora) {
  Parameter& weight = *mapping.parameter;
  const ops::ParameterSpec& spec = weight.spec();
  const int64_t out_features = spec.shape[0] / spec.fused_count, in_features = spec.shape[1];
  ops::ShardSpec shard_spec = spec.shard_spec;
  shard_spec.block_count /= std::min(shard_spec.block_count, spec.fused_count);
  const auto declare = [&](const char* name, std::vector<int64_t> shape, double init_std,
                           ops::ShardSpec::Axis axis) {
    Parameter& matrix = model.parameters().declare(
        std::format("{}.{}.{}", weight.name(), name, mapping.part),
        {.shape = std::move(shape),
         .init_std = init_std,
         .decay = true,
         .shard_spec = shard_spec.axis == axis ? shard_spec : ops::ShardSpec()});
    matrix.is_adapter = true;
    return &matrix;
  };
  weight.adapters.resize(spec.fused_count);
  // The standard deviation matches PEFT's uniform initialization.
  weight.adapters[mapping.part] = {
      declare("down", {lora.rank, in_features}, 1 / std::sqrt(3 * in_features),
              ops::ShardSpec::kColumns),
      declare("up", {out_features, lora.rank}, 0, ops::ShardSpec::kRows),
      lora.alpha.value_or(2 * lora.rank) / lora.rank};
}

void add_adapters(Model& model, WeightMappings matrices, const LoraOptions& lora) {
  std::erase_if(matrices, [](const WeightMapping& mapping) {
    return mapping.parameter->spec().shape.size() != 2 || mapping.parameter->spec().is_embedding;
  });
  const auto targets = select_matching(lora.targets, matrices, "lora.targets");
  for (const WeightMapping& mapping : matrices) {
    if (lora.targets.empty() || targets.contains(&mapping)) add_adapter(model, mapping, lora);
  }
}

}  // namespace

void LoraOptions::register_options(Options& options) {
  options.add("lora.rank", rank, "Freeze the model, and train adapters of this rank; 0 for none.")
      .at_least(0)
      .at_most(4096);
  options
      .add("lora.alpha", alpha, "Adapter outputs are scaled by alpha / rank. Auto: twice the rank.")
      .above(0);
  options.add("lora.targets", targets,
              "Patterns of the layers that get an adapter, such as `q_proj`. By default, every "
              "matrix except embeddings and heads.");
  options.add("lora.train", train,
              "Patterns of weights to train in full, in addition to the adapters.");
}

void apply_lora_and_freeze(Model& model, const LoraOptions& lora, const Strings& freeze,
                           bool trains_token_embeddings) {
  if (lora.rank == 0 && freeze.empty()) return;
  if (!model.supports_frozen_weights())
    throw UserError("LoRA and model.freeze support only text models");
  const WeightMappings mappings = find_family(model.config()).stored_names(model);
  const auto frozen = select_matching(freeze, mappings, "model.freeze"),
             trained = select_matching(lora.train, mappings, "lora.train");
  const auto is_frozen = [&](const WeightMapping& mapping) {
    return frozen.contains(&mapping) || (lora.rank > 0 && !trained.contains(&mapping) &&
                                         !(trains_token_embeddings && mapping.has_vocab_dimension));
  };
  for (const WeightMapping& mapping : mappings) {
    if (const WeightMapping& first = *(&mapping - mapping.part);
        is_frozen(first) != is_frozen(mapping)) {
      throw UserError("{} and {} are fused into one matrix; freeze both or neither", first.names[0],
                      mapping.names[0]);
    }
    if (is_frozen(mapping)) model.parameters().freeze(*mapping.parameter);
  }
  if (lora.rank > 0) add_adapters(model, mappings, lora);
  if (model.parameters().count() == 0) throw UserError("model.freeze leaves nothing to train");
}

std::string get_module_name(const std::string& weight_name) {
  return weight_name.substr(0, weight_name.rfind('.'));
}

}  // namespace tandem::models
