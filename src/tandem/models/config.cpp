#include "tandem/models/config.h"

#include "tandem/core/error.h"

namespace tandem::models {

Config::Config(nlohmann::json values, std::string source)
    : values_(std::move(values)), source_(std::move(source)) {
  if (!values_.is_object()) throw UserError("{} must contain one JSON object", source_);
}

Config Config::get_section(const std::string& key) const {
  if (has(key) && !values_[key].is_object()) throw_config_error(key, "it must be an object");
  return {has(key) ? values_[key] : nlohmann::json::object(), source_ + ": " + key};
}

bool Config::has(const std::string& key) const {
  accessed_keys_->insert(key);
  return values_.contains(key) && !values_[key].is_null();
}

void Config::throw_config_error(const std::string& key, const std::string& hint) const {
  throw UserError("{}: {} is {}; {}", source_, key, has(key) ? values_[key].dump() : "not set",
                  hint);
}

int64_t Config::size(const std::string& key, int64_t default_value) const {
  // Products of two sizes and a few small factors then stay within int64_t.
  constexpr int64_t kMaxSize = 1 << 24;
  if (!has(key)) return default_value;
  const nlohmann::json& value = values_[key];
  if (!value.is_number_integer() || value < 1 || value > kMaxSize) {
    throw_config_error(key, "it must be an integer from 1 to " + format_integer(kMaxSize));
  }
  return value;
}

std::vector<int64_t> Config::get_sizes(const std::string& key,
                                       std::vector<int64_t> default_value) const {
  if (!has(key)) return default_value;
  if (!values_[key].is_array()) throw_config_error(key, "it must be a list, such as \"[1, 2]\"");
  std::vector<int64_t> result;
  for (const nlohmann::json& item : values_[key])
    result.push_back(Config({{key, item}}, source_).size(key, 1));
  return result;
}

int64_t Config::get_layer_count(const std::string& key, int64_t default_value) const {
  const int64_t count = size(key, default_value);
  if (count > kMaxLayerCount)
    throw_config_error(key, std::format("the limit is {}", kMaxLayerCount));
  return count;
}

int32_t Config::get_token_id(const std::string& key, int32_t default_value,
                             int64_t vocab_size) const {
  if (!has(key)) return default_value;
  const nlohmann::json& value = values_[key];
  if (!value.is_number_integer() || value < 0 || value >= vocab_size) {
    throw_config_error(key, std::format("it must be a token ID from 0 to {}", vocab_size - 1));
  }
  return value;
}

int64_t Config::get_head_size(const std::string& key, int64_t head_count,
                              int64_t hidden_size) const {
  if (hidden_size % head_count != 0)
    throw_config_error(key, std::format("it must divide the hidden size, {}", hidden_size));
  return hidden_size / head_count;
}

double Config::get_positive_double(const std::string& key, double default_value) const {
  if (!has(key)) return default_value;
  if (!values_[key].is_number() || values_[key] <= 0)
    throw_config_error(key, "it must be a number above 0");
  return values_[key];
}

double Config::get_probability(const std::string& key, double default_value) const {
  if (!has(key)) return default_value;
  const nlohmann::json& value = values_[key];
  if (!value.is_number() || value < 0 || value >= 1)
    throw_config_error(key, "it must be at least 0 and less than 1");
  return value;
}

bool Config::get_bool(const std::string& key, bool default_value) const {
  if (!has(key)) return default_value;
  if (!values_[key].is_boolean()) throw_config_error(key, "it must be true or false");
  return values_[key];
}

std::string Config::get_string(const std::string& key, const std::string& default_value) const {
  if (!has(key)) return default_value;
  if (!values_[key].is_string()) throw_config_error(key, "it must be a string");
  return values_[key];
}

}  // namespace tandem::models
