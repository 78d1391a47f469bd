#include "tandem/models/family.h"

#include <deque>
#include <regex>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/models/builtin.h"

namespace tandem::models {
namespace {

// Expands "a{b,c}d" to "abd" for part 0, or "acd" for part 1.
std::string expand_part_name(const std::string& name, int64_t part) {
  size_t begin = name.find('{');
  if (begin == std::string::npos) return name;
  const std::string prefix = name.substr(0, begin), suffix = name.substr(name.find('}') + 1);
  for (; part > 0; --part) begin = name.find(',', begin + 1);
  return prefix + name.substr(begin + 1, name.find_first_of(",}", begin + 1) - begin - 1) + suffix;
}

std::deque<Family>& get_families() {
  static std::deque<Family> registry = make_builtin_families();
  return registry;
}

}  // namespace

std::vector<WeightMapping> map_weight_names(
    Model& model, const std::vector<std::pair<std::string, std::string>>& rules,
    const std::map<std::string, Strings>& aliases) {
  const std::vector<std::pair<std::regex, std::string>> compiled(rules.begin(), rules.end());
  std::vector<WeightMapping> mappings;
  for (Parameter* entry : model.parameters().get_all()) {
    if (entry->is_adapter) continue;
    Parameter& parameter = *entry;
    const std::string& internal_name = parameter.name();
    std::string external_name = internal_name;
    for (const auto& [pattern, replacement] : compiled)
      external_name = std::regex_replace(external_name, pattern, replacement);
    for (int64_t part = 0; part < parameter.spec().fused_count; ++part) {
      Strings names = aliases.contains(internal_name) ? aliases.at(internal_name) : Strings();
      names.insert(names.begin(), expand_part_name(external_name, part));
      mappings.push_back({.parameter = &parameter,
                          .part = part,
                          .names = names,
                          .has_vocab_dimension = parameter.spec().has_vocab_dimension});
    }
  }
  return mappings;
}

void register_family(Family family) { get_families().push_front(std::move(family)); }

const Family& find_family(const Config& config) {
  std::vector<std::string> known;
  for (const Family& family : get_families()) {
    if (config.get_string("model_type", "") == family.model_type) return family;
    known.push_back(family.model_type);
  }
  config.throw_config_error("model_type", "Tandem implements " + join(known));
}

std::unique_ptr<Model> create_model(const Config& config) {
  const Family& family = find_family(config);
  for (const char* key : {"pruned_heads", "quantization_config", "per_layer_config"}) {
    if (config.has(key) && !config.values()[key].empty()) {
      config.throw_config_error(key, "Tandem does not implement that");
    }
  }
  if (config.get_bool("add_cross_attention", false)) {
    config.throw_config_error("add_cross_attention",
                              "Tandem adds no cross-attention to " + family.model_type);
  }
  auto model = family.create(config);
  const Dimensions dimensions = model->dimensions();
  for (const Parameter& parameter : model->parameters()) {
    TORCH_CHECK(
        !parameter.spec().has_vocab_dimension || parameter.spec().shape[0] == dimensions.vocabulary,
        parameter.name(),
        " does not have a row for each token id; declare it with TableRows::kOther");
  }
  // transformers applies it to every attention layer, and reads null as false.
  if (config.values().contains("is_causal") &&
      (dimensions.encoder.layers > 0 ||
       config.get_bool("is_causal", false) != dimensions.stack.attention.causal)) {
    config.throw_config_error("is_causal",
                              "Tandem does not change the attention mask of " + family.model_type);
  }
  return model;
}

void validate_precision(const Model& model, const runtime::DeviceConfig& device_config) {
  const Family& family = find_family(model.config());
  if (family.overflows_fp16 && device_config.precision == runtime::Precision::kFloat16) {
    throw UserError("the activations of {} overflow fp16; set the precision to bf16 or fp32",
                    family.model_type);
  }
}

}  // namespace tandem::models
