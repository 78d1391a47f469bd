#include "tandem/tools/translate/recipe_builder.h"

#include <yaml-cpp/yaml.h>

#include "tandem/core/error.h"

namespace tandem::translate {
namespace {

void emit_yaml(YAML::Emitter& out, const RecipeBuilder::Value& value) {
  if (value.is_object()) {
    out << YAML::BeginMap;
    for (const auto& [key, item] : value.items()) {
      // A validation set's name is user-supplied text.
      const bool is_plain_key =
          key.find_first_not_of("abcdefghijklmnopqrstuvwxyz_") == std::string::npos;
      if (!is_plain_key) out << YAML::DoubleQuoted;
      emit_yaml(out << key, item);
    }
    out << YAML::EndMap;
  } else if (value.is_array()) {
    out << YAML::Flow << YAML::BeginSeq;
    for (const RecipeBuilder::Value& item : value) emit_yaml(out, item);
    out << YAML::EndSeq;
  } else if (value.is_string()) {
    out << YAML::DoubleQuoted << value.get<std::string>();
  } else {
    // YAML 1.1 parsers read an exponent without a decimal point as a string.
    std::string text = value.dump();
    if (const size_t end = text.find_first_not_of("-0123456789");
        value.is_number() && end != std::string::npos && text[end] == 'e') {
      text.insert(end, ".0");
    }
    out << text;
  }
}

}  // namespace

void RecipeBuilder::add(const std::string& key, const Value& value) {
  recipe_.merge_patch({{key, value}});
}

void RecipeBuilder::add_warning(const std::string& subject, const std::string& message) {
  warnings_.push_back(std::format("{}: {}.", subject, message));
}

std::string RecipeBuilder::to_yaml(const std::string& title) const {
  std::string text = std::format("# {}\n", title);
  for (const std::string& warning : warnings_) text += std::format("# - {}\n", warning);
  YAML::Emitter out;
  emit_yaml(out, recipe_);
  return text + out.c_str() + "\n";
}

std::string quote(const std::string& text) {
  return RecipeBuilder::Value(text).dump(-1, ' ', /*ensure_ascii=*/true);
}

std::string escape_path(const std::filesystem::path& path) {
  const std::string& text = path.native();
  return text.starts_with('~') || text.starts_with('$') ? "./" + text : text;
}

std::string escape_glob(const std::filesystem::path& path) {
  std::string text;
  for (const char c : escape_path(path)) {
    if (c == '\\') text += c;
    text += c == '*' || c == '?' || c == '[' ? std::string{'[', c, ']'} : std::string{c};
  }
  return text;
}

int64_t multiply_counts(std::initializer_list<int64_t> counts) {
  int64_t total = 1;
  for (const int64_t count : counts) {
    if (count < 1 || __builtin_mul_overflow(total, count, &total)) {
      throw UserError("{} cannot be a batch size, or a count of batches or devices; correct it",
                      count);
    }
  }
  return total;
}

}  // namespace tandem::translate
