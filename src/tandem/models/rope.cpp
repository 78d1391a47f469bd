#include "tandem/models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "tandem/core/error.h"

namespace tandem::models {
namespace {

// kDynamic differs from kDefault only beyond the maximum sequence length.
enum class RopeType { kDefault, kDynamic, kLinear, kLlama3, kYarn };

constexpr double kTwoPi = 2 * std::numbers::pi;

double compute_ramp(double x, double from, double to) {
  return std::clamp((x - from) / (to - from), 0.0, 1.0);
}

constexpr auto kOriginalLengthKey = "original_max_position_embeddings";

const char* get_rope_section_key(const Config& config) {
  const bool has_parameters = config.has("rope_parameters");
  const bool has_scaling = config.has("rope_scaling") && !config.values()["rope_scaling"].empty();
  return has_scaling || !has_parameters ? "rope_scaling" : "rope_parameters";
}

// Reads only the entries that have an effect, so that an override of any other is an error.
struct RopeConfig {
  RopeConfig(const Config& config, int64_t max_sequence_length)
      : section(config.get_section(get_rope_section_key(config))) {
    for (const Config* location : {&std::as_const(section), &config}) {
      if (location->get_positive_double("partial_rotary_factor", 1) != 1)
        location->throw_config_error("partial_rotary_factor", "it must be 1");
    }
    if (section.has("mscale")) section.throw_config_error("mscale", "set attention_factor instead");
    if (section.has("full_attention")) {
      section.throw_config_error("full_attention", "Tandem implements no parameters by layer type");
    }
    const bool has_type = section.has("type");
    type = section.get_choice<RopeType>(
        section.has("rope_type") || !has_type ? "rope_type" : "type", "default",
        {{"default", RopeType::kDefault},
         {"dynamic", RopeType::kDynamic},
         {"linear", RopeType::kLinear},
         {"llama3", RopeType::kLlama3},
         {"yarn", RopeType::kYarn}});
    base =
        section.get_positive_double("rope_theta", config.get_positive_double("rope_theta", 10000));
    if (type == RopeType::kDefault) return;
    original_length = section.size(kOriginalLengthKey, max_sequence_length);
    // In transformers the top-level entry takes precedence.
    if (has_original_length()) original_length = config.size(kOriginalLengthKey, original_length);
    factor = section.get_positive_double("factor", 1.0 * max_sequence_length / original_length);
    if (type == RopeType::kLlama3) {
      low_freq_factor = section.get_positive_double("low_freq_factor", 1);
      high_freq_factor = section.get_positive_double("high_freq_factor", 4);
    } else if (type == RopeType::kYarn) {
      beta_fast = section.get_positive_double("beta_fast", 32);
      beta_slow = section.get_positive_double("beta_slow", 1);
      truncate = section.get_bool("truncate", true);
      attention_factor = section.get_positive_double("attention_factor",
                                                     1 + 0.1 * std::log(std::max(factor, 1.0)));
    }
  }

  bool has_original_length() const { return type == RopeType::kLlama3 || type == RopeType::kYarn; }

  Config section;
  RopeType type;
  int64_t original_length = 1;
  double base, factor = 1, attention_factor = 1;
  double low_freq_factor = 0, high_freq_factor = 0, beta_fast = 1, beta_slow = 1;
  bool truncate = false;
};

void validate_section_override(const std::string& key, const nlohmann::json& overrides) {
  const RopeConfig rope(Config(overrides, "model.set"), /*max_sequence_length=*/1);
  for (const auto& [name, value] : rope.section.values().items()) {
    if (!rope.section.accessed_keys().contains(name)) {
      rope.section.throw_config_error(name, "it has no effect with this rope_type");
    }
    if (overrides.value(name, value) != value) {
      throw UserError("model.set.{} and model.set.{} set {} to different values; keep one", key,
                      name, name);
    }
  }
}

}  // namespace

void prepare_rope_overrides(Config& config, const nlohmann::json& overrides) {
  const std::string old_key = get_rope_section_key(config);
  nlohmann::json old_section = config.get_section(old_key).values();
  const Config requested(overrides, "model.set");
  if (requested.has("rope_scaling") && requested.has("rope_parameters")) {
    throw UserError(
        "model.set.rope_scaling and model.set.rope_parameters name the same setting; keep one");
  }
  if (overrides.contains("rope_scaling") || overrides.contains("rope_parameters")) {
    const std::string key = get_rope_section_key(requested);
    validate_section_override(key, overrides);
    if (old_section.contains("rope_theta")) config.set("rope_theta", old_section["rope_theta"]);
    if (requested.get_section(key).has(kOriginalLengthKey)) config.erase(kOriginalLengthKey);
    config.erase("rope_scaling");
    config.erase("rope_parameters");
  } else if (overrides.contains("rope_theta") && old_section.contains("rope_theta")) {
    old_section["rope_theta"] = overrides["rope_theta"];
    config.set(old_key, old_section);
  }
}

void make_rope_defaults_explicit(Config& config, int64_t max_sequence_length) {
  const RopeConfig rope(config, max_sequence_length);
  nlohmann::json section = nlohmann::json::object();
  for (const auto& [name, value] : rope.section.values().items()) {
    if (!value.is_null()) section[name] = value;
  }
  if (rope.type != RopeType::kDefault) section["factor"] = rope.factor;
  if (rope.has_original_length()) section[kOriginalLengthKey] = rope.original_length;
  if (rope.type == RopeType::kLlama3) {
    section["low_freq_factor"] = rope.low_freq_factor;
    section["high_freq_factor"] = rope.high_freq_factor;
  }
  if (!rope.section.values().empty()) config.set(get_rope_section_key(config), section);
  if (!config.has("rope_theta")) config.erase("rope_theta");
}

RotaryEmbedding::RotaryEmbedding(const Config& config, int64_t head_size,
                                 int64_t max_sequence_length) {
  const RopeConfig rope(config, max_sequence_length);
  const RopeType rope_type = rope.type;
  const double base = rope.base, original_length = rope.original_length, factor = rope.factor;
  attention_factor_ = rope.attention_factor;

  // YaRN's ramp spans the channel pairs that complete from beta_fast to beta_slow rotations in the
  // original sequence length.
  const auto find_correction_dim = [&](double rotation_count) {
    return head_size * std::log(original_length / (rotation_count * kTwoPi)) / (2 * std::log(base));
  };
  double ramp_begin = find_correction_dim(rope.beta_fast),
         ramp_end = find_correction_dim(rope.beta_slow);
  if (rope.truncate)
    std::tie(ramp_begin, ramp_end) = std::pair(std::floor(ramp_begin), std::ceil(ramp_end));
  ramp_begin = std::max(ramp_begin, 0.0);
  ramp_end = std::min(ramp_end, head_size - 1.0);

  for (int64_t pair = 0; pair < head_size / 2; ++pair) {
    const double inv_freq = std::pow(base, -2.0 * pair / head_size);
    double interpolation_fraction =
        rope_type == RopeType::kLinear ? 1 : 0;  // the fraction that `factor` divides
    if (rope_type == RopeType::kYarn)
      interpolation_fraction =
          compute_ramp(pair, ramp_begin, ramp_end == ramp_begin ? ramp_end + 1e-3 : ramp_end);
    if (rope_type == RopeType::kLlama3) {
      interpolation_fraction = 1 - compute_ramp(original_length * inv_freq / kTwoPi,
                                                rope.low_freq_factor, rope.high_freq_factor);
    }
    inv_freq_.push_back(inv_freq * (1 - interpolation_fraction + interpolation_fraction / factor));
  }
}

ops::Rope RotaryEmbedding::operator()(const ops::VarlenLayout& layout) const {
  if (!device_inv_freq_.defined())
    device_inv_freq_ = ops::upload(inv_freq_, layout.positions.device());
  ops::Rope rope(layout.positions.to(at::kDouble).outer(device_inv_freq_), /*is_neox_style=*/true);
  rope.cos_sin.mul_(attention_factor_);
  return rope;
}

}  // namespace tandem::models
