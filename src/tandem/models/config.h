#pragma once

#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "tandem/core/strings.h"

namespace tandem::models {

// A Hugging Face config.json. A getter throws UserError for a value of the wrong type or range, and
// returns `default_value` for a key that is missing or null.
class Config {
 public:
  static constexpr int64_t kMaxLayerCount = 4096;

  // `source` names the file in messages.
  Config(nlohmann::json values, std::string source);

  int64_t size(const std::string& key, int64_t default_value) const;
  std::vector<int64_t> get_sizes(const std::string& key, std::vector<int64_t> default_value) const;
  int64_t get_layer_count(const std::string& key, int64_t default_value) const;
  // A token ID in [0, vocab_size).
  int32_t get_token_id(const std::string& key, int32_t default_value, int64_t vocab_size) const;
  double get_positive_double(const std::string& key, double default_value) const;
  double get_probability(const std::string& key, double default_value) const;
  bool get_bool(const std::string& key, bool default_value) const;
  std::string get_string(const std::string& key, const std::string& default_value) const;
  // Maps the string at `key` to its value in `choices`.
  template <typename T>
  T get_choice(const std::string& key, const std::string& default_value,
               const std::vector<std::pair<std::string, T>>& choices) const {
    std::vector<std::string> names;
    for (const auto& [name, value] : choices) {
      if (get_string(key, default_value) == name) return value;
      names.push_back(name);
    }
    throw_config_error(key, "Tandem implements " + join(names));
  }
  // Returns hidden_size / head_count. Throws an error that names `key` if that is not an integer.
  int64_t get_head_size(const std::string& key, int64_t head_count, int64_t hidden_size) const;

  // The object at `key`, or an empty config.
  Config get_section(const std::string& key) const;

  bool has(const std::string& key) const;
  // Throws "FILE: KEY is VALUE; HINT".
  [[noreturn]] void throw_config_error(const std::string& key, const std::string& hint) const;

  void set(const std::string& key, nlohmann::json value) { values_[key] = std::move(value); }
  void erase(const std::string& key) { values_.erase(key); }
  const nlohmann::json& values() const { return values_; }
  // The keys that were read from this config or a copy of it.
  const std::set<std::string>& accessed_keys() const { return *accessed_keys_; }

 private:
  nlohmann::json values_;
  std::string source_;
  std::shared_ptr<std::set<std::string>> accessed_keys_ = std::make_shared<std::set<std::string>>();
};

}  // namespace tandem::models
