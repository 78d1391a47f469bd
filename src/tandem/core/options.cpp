#include "tandem/core/options.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <ranges>
#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/core/yaml.h"

namespace tandem {
namespace {

using Json = nlohmann::ordered_json;

// Thrown by a parser with a description of the expected value; `Options::set` adds the location and
// the actual value.
struct InvalidValueError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

std::string get_leaf_name(const std::string& key) { return key.substr(key.rfind('.') + 1); }

std::string to_flow_yaml(const YAML::Node& node) {
  YAML::Emitter out;
  out.SetSeqFormat(YAML::Flow);
  out.SetMapFormat(YAML::Flow);
  out << node;
  return out.c_str();
}

// Formats a user's value without expanding it, since aliases can make a short file a huge tree.
std::string format_user_value(const YAML::Node& node) {
  if (node.IsScalar()) return std::format("'{}'", node.Scalar());
  return node.IsNull() ? "empty" : node.IsMap() ? "a map" : "a list";
}

// Editors parse 1_000 as a string, and some do the same with 1e-4.
Json make_number_schema(const char* type) {
  return {{"type", {type, "string"}}, {"pattern", "^[-+]?[0-9_.]+([eE][-+]?[0-9]+)?$"}};
}

// The value that an editor parses from an unquoted scalar, such as `true` or `8`.
Json parse_json_scalar(const std::string& scalar) {
  return Json::accept(scalar) ? Json::parse(scalar) : Json(scalar);
}

template <typename T>
struct Codec;

template <>
struct Codec<bool> {
  static constexpr auto kType = "true or false";
  static Json schema() { return {{"type", "boolean"}}; }
  static bool parse(const YAML::Node& node) {
    bool value = false;
    if (!YAML::convert<bool>::decode(node, value)) throw InvalidValueError(kType);
    return value;
  }
  static YAML::Node dump(bool value) { return YAML::Node(value); }
};

// Accepts 1e6 and 1_000_000 too.
double parse_number(const YAML::Node& node, const char* type) {
  std::string text = node.IsScalar() ? node.Scalar() : "";
  std::erase(text, '_');
  double value = 0;
  if (!YAML::convert<double>::decode(YAML::Node(text), value) || !std::isfinite(value)) {
    throw InvalidValueError(type);
  }
  return value;
}

template <>
struct Codec<double> {
  static constexpr auto kType = "a number";
  static Json schema() { return make_number_schema("number"); }
  static double parse(const YAML::Node& node) { return parse_number(node, kType); }
  static YAML::Node dump(double value) {
    // YAML 1.1 parsers read an exponent without a decimal point as a string.
    std::string text = std::format("{}", value);
    const size_t exponent = text.find('e');
    if (exponent != std::string::npos && !text.contains('.')) {
      text.insert(exponent, ".0");
    }
    return YAML::Node(text);
  }
};

template <>
struct Codec<int64_t> {
  static constexpr auto kType = "an integer";
  static Json schema() { return make_number_schema("integer"); }
  static int64_t parse(const YAML::Node& node) {
    const double value = parse_number(node, kType);
    if (value != std::floor(value)) throw InvalidValueError(kType);
    if (std::abs(value) >= 0x1p53) throw InvalidValueError("an integer below 2^53");
    return static_cast<int64_t>(value);
  }
  static YAML::Node dump(int64_t value) { return YAML::Node(value); }
};

template <>
struct Codec<std::string> {
  static constexpr auto kType = "text";
  static Json schema() { return {{"type", {"string", "number", "boolean", "null"}}}; }
  static std::string parse(const YAML::Node& node) {
    if (node.IsNull()) return "";
    if (!node.IsScalar()) throw InvalidValueError("text; put it in quotes");
    return node.Scalar();
  }
  static YAML::Node dump(const std::string& value) { return YAML::Node(value); }
};

template <typename T>
struct Codec<std::optional<T>> {
  static constexpr auto kType = Codec<T>::kType;
  static Json schema() { return {{"anyOf", {Codec<T>::schema(), {{"enum", {"auto", nullptr}}}}}}; }
  static std::optional<T> parse(const YAML::Node& node) {
    if (node.IsNull() || (node.IsScalar() && node.Scalar() == "auto")) return std::nullopt;
    return Codec<T>::parse(node);
  }
  static YAML::Node dump(const std::optional<T>& value) {
    return value ? Codec<T>::dump(*value) : YAML::Node("auto");
  }
};

template <>
struct Codec<Strings> {
  static constexpr auto kType = "text or a list";
  static Json schema() {
    const Json text = Codec<std::string>::schema();
    return {{"anyOf", {text, {{"type", "array"}, {"items", text}}}}};
  }
  static Strings parse(const YAML::Node& node) {
    if (node.IsScalar()) return {node.Scalar()};
    if (node.IsMap()) throw InvalidValueError(kType);
    Strings values;
    for (const auto& item : node) {
      if (!item.IsScalar()) throw InvalidValueError("a flat list with no empty item");
      values.push_back(item.Scalar());
    }
    return values;
  }
  static YAML::Node dump(const Strings& values) {
    YAML::Node node(values);
    node.SetStyle(YAML::EmitterStyle::Flow);
    return node;
  }
};

template <typename T>
std::map<std::string, T> parse_map(const YAML::Node& node) {
  std::map<std::string, T> values;
  for (const auto& item : node) {
    if (!item.first.IsScalar() ||
        !values.emplace(item.first.Scalar(), Codec<T>::parse(item.second)).second) {
      throw InvalidValueError("a map without duplicate names");
    }
  }
  return values;
}

template <typename T>
YAML::Node dump_map(const std::map<std::string, T>& values) {
  YAML::Node node(YAML::NodeType::Map);
  for (const auto& [name, value] : values) node[name] = Codec<T>::dump(value);
  node.SetStyle(YAML::EmitterStyle::Flow);
  return node;
}

template <>
struct Codec<NamedNumbers> {
  static constexpr auto kType = "a map from names to numbers";
  static Json schema() {
    return {{"type", {"object", "null"}}, {"additionalProperties", Codec<double>::schema()}};
  }
  static NamedNumbers parse(const YAML::Node& node) {
    if (!node.IsMap() && !node.IsNull()) throw InvalidValueError(kType);
    return parse_map<double>(node);
  }
  static YAML::Node dump(const NamedNumbers& values) { return dump_map(values); }
};

template <>
struct Codec<NamedStrings> {
  static constexpr auto kType = "text, a list, or a map from names to those";
  static Json schema() {
    const Json list = Codec<Strings>::schema();
    return {{"anyOf", {list, {{"type", "object"}, {"additionalProperties", list}}}}};
  }
  static NamedStrings parse(const YAML::Node& node, const std::string& default_name) {
    if (node.IsMap()) return parse_map<Strings>(node);
    NamedStrings values;
    if (Strings list = Codec<Strings>::parse(node); !list.empty()) values[default_name] = list;
    return values;
  }
  static YAML::Node dump(const NamedStrings& values) { return dump_map(values); }
};

// The known key that the user most likely meant: a close spelling, or the same last component in
// another section.
std::string suggest_key(const std::string& key, const Strings& keys) {
  if (std::string closest_key = find_closest_match(key, keys); !closest_key.empty())
    return closest_key;
  const std::string leaf_name = get_leaf_name(key);
  for (const bool require_exact_match : {true, false}) {
    for (const auto& known_key : keys) {
      const std::string known_leaf_name = get_leaf_name(known_key);
      const bool is_related =
          known_leaf_name.size() > 3 && leaf_name.size() > 3 &&
          (leaf_name.contains(known_leaf_name) || known_leaf_name.starts_with(leaf_name));
      if (known_leaf_name == leaf_name || (!require_exact_match && is_related)) return known_key;
    }
  }
  return "";
}

}  // namespace

Option& Option::at_least(double min_value) {
  min_ = min_value;
  return *this;
}

Option& Option::above(double min_value) {
  is_min_exclusive_ = true;
  return at_least(min_value);
}

Option& Option::at_most(double max_value) {
  max_ = max_value;
  return *this;
}

Option& Option::below(double max_value) {
  is_max_exclusive_ = true;
  return at_most(max_value);
}

Option& Option::allow_change_on_resume() {
  can_change_on_resume_ = true;
  return *this;
}

std::string Option::format_constraints() const {
  Strings parts{type_};
  if (std::isfinite(min_)) {
    parts.push_back(std::format("{} {:.15g}", is_min_exclusive_ ? "above" : "at least", min_));
  }
  if (std::isfinite(max_)) {
    parts.push_back(std::format("{} {:.15g}", is_max_exclusive_ ? "below" : "at most", max_));
  }
  return join(parts);
}

void Option::check_range(double value) const {
  if ((is_min_exclusive_ ? value <= min_ : value < min_) ||
      (is_max_exclusive_ ? value >= max_ : value > max_)) {
    throw InvalidValueError(format_constraints());
  }
}

template <typename T>
Option& Options::add(std::string key, T& value, std::string help) {
  Option& option = options_.emplace_back();
  option.key_ = std::move(key);
  option.help_ = std::move(help);
  option.type_ = Codec<T>::kType;
  option.schema_ = Codec<T>::schema().dump();
  option.dump_ = [&value] { return Codec<T>::dump(value); };
  if constexpr (std::is_same_v<T, NamedStrings> || std::is_same_v<T, NamedNumbers>) {
    option.parse_entry_ = [&value](const std::string& name, const YAML::Node& node) {
      value[name] = Codec<typename T::mapped_type>::parse(node);
    };
  }
  option.parse_ = [&value](const Option& self, const YAML::Node& node) {
    if constexpr (std::is_same_v<T, NamedStrings>) {
      value = Codec<T>::parse(node, get_leaf_name(self.key_));
    } else {
      value = Codec<T>::parse(node);
    }
    if constexpr (std::is_convertible_v<T, std::optional<double>>) {
      if (const std::optional<double> number = value) self.check_range(*number);
    }
  };
  return option;
}

template Option& Options::add(std::string, bool&, std::string);
template Option& Options::add(std::string, int64_t&, std::string);
template Option& Options::add(std::string, double&, std::string);
template Option& Options::add(std::string, std::string&, std::string);
template Option& Options::add(std::string, std::optional<bool>&, std::string);
template Option& Options::add(std::string, std::optional<int64_t>&, std::string);
template Option& Options::add(std::string, std::optional<double>&, std::string);
template Option& Options::add(std::string, std::optional<std::string>&, std::string);
template Option& Options::add(std::string, Strings&, std::string);
template Option& Options::add(std::string, NamedStrings&, std::string);
template Option& Options::add(std::string, NamedNumbers&, std::string);

Option& Options::add_indexed_choice(std::string key, const Strings& names,
                                    const std::function<size_t()>& get,
                                    const std::function<void(size_t)>& set, std::string help) {
  Option& option = options_.emplace_back();
  option.key_ = std::move(key);
  option.help_ = std::move(help);
  option.type_ = "one of " + join(names);
  Json enum_values = names;
  for (const std::string& name : names) {
    if (!parse_json_scalar(name).is_string()) enum_values.push_back(parse_json_scalar(name));
  }
  option.schema_ = Json{{"enum", enum_values}}.dump();
  option.dump_ = [names, get] { return YAML::Node(names[get()]); };
  option.parse_ = [names, set](const Option& self, const YAML::Node& node) {
    const auto found = std::ranges::find(names, node.IsScalar() ? node.Scalar() : "");
    if (found == names.end()) throw InvalidValueError(self.type_);
    set(found - names.begin());
  };
  return option;
}

const Option* Options::find(const std::string& key) const {
  const auto found = std::ranges::find(options_, key, &Option::key_);
  return found == options_.end() ? nullptr : &*found;
}

Strings Options::get_keys() const {
  Strings keys;
  for (const Option& option : options_) keys.push_back(option.key_);
  return keys;
}

void Options::set(const std::string& key, const YAML::Node& node, const std::string& file, int line,
                  std::set<std::string>& assigned_keys) {
  const auto format_location = [&](int line_index) {
    return file.empty() ? "command line" : std::format("{}:{}", file, line_index + 1);
  };
  const Option* option = find(key);
  const Option* parent = find(key.substr(0, key.rfind('.')));
  if (option != nullptr || (parent != nullptr && parent->parse_entry_)) {
    if (!assigned_keys.insert(key).second) {
      throw UserError("{}: '{}' is set twice; keep one", format_location(line), key);
    }
    try {
      option != nullptr ? option->parse_(*option, node)
                        : parent->parse_entry_(get_leaf_name(key), node);
      return;
    } catch (const InvalidValueError& error) {
      throw UserError("{}: {} is {}; it must be {}", format_location(line), key,
                      format_user_value(node), error.what());
    }
  }

  const std::string prefix = key.empty() ? "" : key + ".";
  Strings known_keys = get_keys();
  const auto has_prefix = [&](const std::string& other) { return other.starts_with(prefix); };
  const auto first_child_key = std::ranges::find_if(known_keys, has_prefix);
  if (first_child_key == known_keys.end()) {
    if (const std::string advice = find_advice_ ? find_advice_(key) : ""; !advice.empty()) {
      throw UserError("{}: unknown option {}; {}", format_location(line), key, advice);
    }
    for (const Option& option : options_) {
      known_keys.push_back(option.key_.substr(0, option.key_.find('.')));
    }
    const std::string suggestion = suggest_key(key, known_keys);
    throw UserError("{}: unknown option {}; {}", format_location(line), key,
                    suggestion.empty() ? "`tandem train --options` lists them all"
                                       : std::format("did you mean {}?", suggestion));
  }
  if (!node.IsMap() && !node.IsNull()) {
    throw UserError("{}: {} is {}; it must be a map of options, such as {}", format_location(line),
                    key.empty() ? "the file" : key, format_user_value(node), *first_child_key);
  }
  std::set<std::string> siblings;
  for (const auto& item : node) {
    const std::string name = prefix + (item.first.IsScalar() ? item.first.Scalar() : "?");
    const int line_index = item.first.Mark().line;
    if (name.empty() || !siblings.insert(name).second) {
      throw UserError("{}: '{}' is set twice or is not an option; keep one",
                      format_location(line_index), name);
    }
    set(name, item.second, file, line_index, assigned_keys);
  }
}

void Options::read(const std::string& yaml_text, const std::string& source) {
  const YAML::Node document = parse_yaml(yaml_text, source);
  std::set<std::string> assigned_keys;
  set("", document, source, document.Mark().line, assigned_keys);
}

void Options::assign(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) {
    throw UserError("command line: '{}' is not of the form key.path=value", assignment);
  }
  const std::string key = assignment.substr(0, equals), text = assignment.substr(equals + 1);
  // Only lists, maps, quoted strings and null are parsed as YAML. Anything else is used verbatim,
  // so that a glob or a prompt that contains `: ` or `#` needs no second level of quotes.
  const bool is_yaml = text.empty() || text == "null" || text.find_first_of("[{\"'") == 0;
  const YAML::Node node =
      is_yaml ? parse_yaml(text, std::format("command line: {}={}", key, text)) : YAML::Node(text);
  std::set<std::string> assigned_keys;
  set(key, node, /*file=*/"", /*line=*/0, assigned_keys);
}

std::string Options::to_yaml() const {
  YAML::Node root(YAML::NodeType::Map);
  for (const Option& option : options_) {
    YAML::Node node = root;
    for (const auto component : std::views::split(option.key_, '.')) {
      node.reset(node[std::string(component.begin(), component.end())]);
    }
    node = option.dump_();
  }
  return YAML::Dump(root) + "\n";
}

std::map<std::string, std::string> Options::get_immutable_values() const {
  std::map<std::string, std::string> values;
  for (const Option& option : options_) {
    if (!option.can_change_on_resume_) values[option.key_] = to_flow_yaml(option.dump_());
  }
  return values;
}

std::string Options::to_markdown_table() const {
  std::string table = "| Option | Default | Value | Meaning |\n|---|---|---|---|\n";
  for (const Option& option : options_) {
    table += std::format("| `{}`{} | `{}` | {} | {} |\n", option.key_,
                         option.can_change_on_resume_ ? " †" : "", to_flow_yaml(option.dump_()),
                         option.format_constraints(), option.help_);
  }
  return table +
         "\n† May change when a run resumes. Paths and lengths are compared by the content and "
         "values that they resolve to.\n";
}

std::string Options::to_json_schema() const {
  Json root = {{"$schema", "http://json-schema.org/draft-07/schema#"}};
  for (const Option& option : options_) {
    Json* node = &root;
    for (const auto component : std::views::split(option.key_, '.')) {
      (*node)["type"] = {"object", "null"};
      (*node)["additionalProperties"] = false;
      node = &(*node)["properties"][std::string(component.begin(), component.end())];
    }
    *node = Json::parse(option.schema_);
    (*node)["description"] = option.help_;
    (*node)["default"] = parse_json_scalar(to_flow_yaml(option.dump_()));
    if (std::isfinite(option.min_)) {
      (*node)[option.is_min_exclusive_ ? "exclusiveMinimum" : "minimum"] = option.min_;
    }
    if (std::isfinite(option.max_)) {
      (*node)[option.is_max_exclusive_ ? "exclusiveMaximum" : "maximum"] = option.max_;
    }
  }
  return root.dump(2) + "\n";
}

}  // namespace tandem
