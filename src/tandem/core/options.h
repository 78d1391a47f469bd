// Typed options. A struct member provides the default, and one `add` call registers the name,
// parser, validation, help text and reference entry.
#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace YAML {
class Node;
}

#include "tandem/core/strings.h"

namespace tandem {

using NamedStrings = std::map<std::string, Strings>;
using NamedNumbers = std::map<std::string, double>;

// The maximum size of a YAML options file.
constexpr int64_t kMaxYamlBytes = 16 << 20;

class Option {
 public:
  // Bounds on a number.
  Option& at_least(double min_value);
  Option& above(double min_value);
  Option& at_most(double max_value);
  Option& below(double max_value);

  // The option cannot change the trained weights, so a run may resume with another value.
  Option& allow_change_on_resume();

 private:
  friend class Options;

  std::string format_constraints() const;
  void check_range(double value) const;

  std::string key_, help_, type_;
  std::string schema_;  // JSON Schema for its values, without the bounds
  std::function<void(const Option&, const YAML::Node&)> parse_;
  // For a map option: sets the single entry named by `KEY.NAME`.
  std::function<void(const std::string&, const YAML::Node&)> parse_entry_;
  std::function<YAML::Node()> dump_;
  double min_ = -std::numeric_limits<double>::infinity();
  double max_ = std::numeric_limits<double>::infinity();
  bool is_min_exclusive_ = false, is_max_exclusive_ = false, can_change_on_resume_ = false;
};

// Options bound to the members of structs that outlive it.
class Options {
 public:
  // T is bool, int64_t, double, std::string, a std::optional of one of those (`auto` or null leaves
  // it empty), Strings (a string or a list), NamedStrings (a map of those, or a single entry named
  // after the last component of `key`) or NamedNumbers.
  template <typename T>
  Option& add(std::string key, T& value, std::string help);

  // Registers an option that accepts one of the names in `choices`, each mapped to a value.
  template <typename T>
  Option& add_choice(std::string key, T& value,
                     const std::vector<std::pair<std::string, T>>& choices, std::string help) {
    Strings names;
    for (const auto& entry : choices) names.push_back(entry.first);
    const auto get = [&value, choices] {
      size_t index = 0;
      while (choices.at(index).second != value) ++index;
      return index;
    };
    const auto set = [&value, choices](size_t index) { value = choices[index].second; };
    return add_indexed_choice(std::move(key), names, get, set, std::move(help));
  }

  // Sets the advice for unknown keys. `find_advice` returns "" to fall back to a spelling
  // suggestion.
  void set_unknown_key_advice(std::function<std::string(const std::string& key)> find_advice) {
    find_advice_ = std::move(find_advice);
  }

  // Reads a YAML document; `source` names it in messages.
  void read(const std::string& yaml_text, const std::string& source);

  // Applies one `key.path=value`.
  void assign(const std::string& assignment);

  // The current values, as a document that `read` accepts.
  std::string to_yaml() const;

  // The current value, as text, of each option that may not change on resume.
  std::map<std::string, std::string> get_immutable_values() const;

  // A Markdown table of all options, with the current values as their defaults.
  std::string to_markdown_table() const;

  // A JSON Schema of all options, for validation and completion in editors.
  std::string to_json_schema() const;

  Strings get_keys() const;

 private:
  Option& add_indexed_choice(std::string key, const Strings& names,
                             const std::function<size_t()>& get,
                             const std::function<void(size_t)>& set, std::string help);
  const Option* find(const std::string& key) const;
  // `assigned_keys` collects the options that one document or assignment has set.
  void set(const std::string& key, const YAML::Node& node, const std::string& file, int line,
           std::set<std::string>& assigned_keys);

  std::deque<Option> options_;
  std::function<std::string(const std::string&)> find_advice_;
};

}  // namespace tandem
