#include "tandem/tools/translate/arguments.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::translate {
namespace {

using enum Flag::Kind;

template <typename T>
std::optional<T> parse_number(std::string text) {
  std::erase(text, '_');
  const char* const end = text.data() + text.size();
  T value{};
  const auto [stop, error] =
      std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), end, value);
  return error == std::errc() && stop == end ? std::optional(value) : std::nullopt;
}

bool is_list(const Flag& flag) { return flag.kind == kIntegers || flag.kind == kStrings; }

bool is_flag(const std::string& argument) {
  const bool has_space = argument.find(' ') < argument.find('=');
  return argument.size() > 1 && argument[0] == '-' && !has_space && !parse_number<double>(argument);
}

RecipeBuilder::Value convert_value(const Flag& flag, const std::string& text) {
  const auto make_error = [&](const std::string& expected) {
    return UserError("{} is '{}'; it must be {}", flag.name, text, expected);
  };
  if (!flag.choices.empty() && !std::ranges::contains(flag.choices, text)) {
    throw make_error("one of " + join(flag.choices));
  }
  if (flag.kind == kString || flag.kind == kStrings) return text;
  if (flag.kind == kBoolean) {
    const std::string lowercase_text = to_lower(text);
    if (std::ranges::contains(Strings{"yes", "true", "t", "y", "1"}, lowercase_text)) return true;
    if (std::ranges::contains(Strings{"no", "false", "f", "n", "0"}, lowercase_text)) return false;
    throw make_error("true or false");
  }
  if (flag.kind == kNumber) {
    const auto number = parse_number<double>(text);
    if (!number || !std::isfinite(*number)) throw make_error("a number");
    return *number;
  }
  const auto number = parse_integer(text);
  if (!number) throw make_error("an integer of at most 15 digits");
  return *number;
}

RecipeBuilder::Value parse_flag_value(const Flag& flag, const Strings& texts) {
  if (flag.kind == kSwitch && !texts.empty()) {
    throw UserError("{} takes no value; remove '={}'", flag.name, texts[0]);
  }
  if (texts.empty()) {
    if (flag.kind == kSwitch || flag.kind == kBoolean) return true;
    throw UserError("{} has no value; pass one", flag.name);
  }
  if (!is_list(flag)) return convert_value(flag, texts[0]);
  RecipeBuilder::Value list;
  for (const std::string& text : texts) list.push_back(convert_value(flag, text));
  return list;
}

}  // namespace

std::optional<int64_t> parse_integer(std::string text) {
  const auto number = parse_number<int64_t>(std::move(text));
  return number && std::abs(static_cast<double>(*number)) < 1e15 ? number : std::nullopt;
}

ParsedArguments::ParsedArguments(std::vector<Flag> flags, const Strings& arguments)
    : flags_(std::move(flags)) {
  for (auto next = arguments.begin(); next != arguments.end();) {
    const std::string& argument = *next++;
    if (!is_flag(argument)) {
      const auto flag = std::ranges::find_if(flags_, [&](const Flag& flag) {
        return !flag.name.starts_with('-') && !values_.contains(flag.name);
      });
      if (flag == flags_.end()) throw UserError("'{}' belongs to no flag; remove it", argument);
      values_[flag->name] = convert_value(*flag, argument);
      continue;
    }
    const size_t equals = argument.find('=');
    const Flag& flag = find(argument.substr(0, equals));
    Strings texts;
    if (equals != std::string::npos) texts.push_back(argument.substr(equals + 1));
    while (equals == std::string::npos && flag.kind != kSwitch && next != arguments.end() &&
           !is_flag(*next) && (texts.empty() || is_list(flag))) {
      texts.push_back(*next++);
    }
    values_[flag.name] = parse_flag_value(flag, texts);
  }
}

const Flag& ParsedArguments::find(const std::string& name) const {
  Strings all_names, prefix_matches;
  for (const Flag& flag : flags_) {
    if (flag.name == name) return flag;
    all_names.push_back(flag.name);
    if (name.size() > 2 && flag.name.starts_with(name)) prefix_matches.push_back(flag.name);
  }
  if (prefix_matches.size() == 1) return find(prefix_matches[0]);
  if (!prefix_matches.empty())
    throw UserError("{} could be any of {}; write the full name", name, join(prefix_matches));
  const std::string suggestion = find_closest_match(name, all_names);
  throw UserError("the script has no flag {}; {}", name,
                  suggestion.empty() ? "remove it" : std::format("did you mean {}?", suggestion));
}

const RecipeBuilder::Value& ParsedArguments::operator[](const std::string& name) const {
  return values_.contains(name) ? values_[name] : find(name).default_value;
}

void ParsedArguments::warn_if_set(const Strings& names, const std::string& reason,
                                  RecipeBuilder& builder) const {
  Strings found;
  for (const std::string& name : names) {
    if (values_.contains(find(name).name)) found.push_back(name);
  }
  if (!found.empty()) builder.add_warning(join(found), reason);
}

}  // namespace tandem::translate
