#include "tandem/eval/tasks/template.h"

#include <re2/re2.h>

#include <inja/inja.hpp>

#include "tandem/core/error.h"
#include "tandem/core/options.h"
#include "tandem/core/strings.h"
#include "tandem/data/unicode.h"

namespace tandem::eval {
namespace {

using nlohmann::json;

const RE2& get_cached_regex(const json& text) {
  thread_local std::map<std::string, RE2> compiled;
  constexpr size_t kMaxCachedRegexes = 256;
  if (compiled.size() > kMaxCachedRegexes) compiled.clear();
  const auto& source = text.get_ref<const std::string&>();
  const RE2& regex = compiled.try_emplace(source, source, RE2::Quiet).first->second;
  if (!regex.ok()) throw std::invalid_argument("bad regular expression: " + regex.error());
  return regex;
}

// Applies `edit` to a string, or to each string in a list.
json transform_strings(json value, const std::function<void(std::string&)>& edit) {
  for (json& text : value) edit(text.get_ref<std::string&>());
  return value;
}

json find_all(const inja::Arguments& arguments) {
  const RE2& regex = get_cached_regex(*arguments[1]);
  const auto& text = arguments[0]->get_ref<const std::string&>();
  json matches = json::array();
  absl::string_view match;
  for (size_t offset = 0; offset < text.size() &&
                          regex.Match(text, offset, text.size(), RE2::UNANCHORED, &match, 1);) {
    if (!match.empty()) matches.push_back(std::string(match));
    offset = match.data() - text.data() + std::max<size_t>(1, match.size());
  }
  return matches;
}

// 2 and "2" compare equal.
json find_index(const inja::Arguments& arguments) {
  const auto to_text = [](const json& x) {
    return x.is_string() ? x.get<std::string>() : x.dump();
  };
  for (size_t i = 0; i < arguments[0]->size(); ++i) {
    if (to_text(arguments[0]->at(i)) == to_text(*arguments[1])) return i;
  }
  throw std::invalid_argument(
      std::format("{:.100} is not in {:.100}", arguments[1]->dump(), arguments[0]->dump()));
}

void to_sentence_case(std::string& text) {
  const std::string input = std::exchange(text, "");
  for (std::string_view rest = input; !rest.empty();) {
    const auto code_point = static_cast<int32_t>(data::pop_code_point(rest));
    std::array<uint8_t, 4> bytes{};
    const auto size = utf8proc_encode_char(
        (text.empty() ? utf8proc_totitle : utf8proc_tolower)(code_point), bytes.data());
    text.append(bytes.begin(), bytes.begin() + size);
  }
}

inja::Environment make_environment() {
  inja::Environment environment;
  environment.set_search_included_templates_in_files(false);
  environment.set_line_statement("\x01");  // the default, `##`, starts many lines of prompts
  environment.add_callback("sub", 3, [](const inja::Arguments& arguments) {
    return transform_strings(*arguments[0], [&](std::string& text) {
      RE2::GlobalReplace(&text, get_cached_regex(*arguments[1]), arguments[2]->get<std::string>());
    });
  });
  environment.add_callback("strip", 1, [](const inja::Arguments& arguments) {
    return transform_strings(*arguments[0],
                             [](std::string& text) { text = std::string(data::strip(text)); });
  });
  environment.add_callback("sentence_case", 1, [](const inja::Arguments& arguments) {
    return transform_strings(*arguments[0], to_sentence_case);
  });
  environment.add_callback("findall", 2, find_all);
  environment.add_callback("index", 2, find_index);
  return environment;
}

}  // namespace

Template compile_template(const std::string& text, const std::string& name) try {
  static inja::Environment environment = make_environment();
  if (RE2::PartialMatch(text, R"(\{[{%][^}]*(\bcapitalize\s*\(|\|\s*capitalize\b))")) {
    throw UserError("{}: Inja's `capitalize` crashes on empty text; use `sentence_case`", name);
  }
  // Inja recurses as deep as an expression or a block nests.
  constexpr size_t kMaxTagBytes = 4096;
  std::string text_without_tags = text;
  RE2::GlobalReplace(&text_without_tags, R"((?s)\{[{%].*?([}%]\}|$))", "");
  if (text.size() - text_without_tags.size() > kMaxTagBytes) {
    throw UserError("{} has over {} bytes in its tags; shorten them", name,
                    format_integer(kMaxTagBytes));
  }
  return [parsed = std::make_shared<inja::Template>(environment.parse(text)), name](
             const json& record, const std::string& location) {
    try {
      return environment.render(*parsed, record);
    } catch (const std::exception& error) {
      Strings fields;
      for (const auto& field : record.items()) fields.push_back(field.key());
      const auto* inja_error = dynamic_cast<const inja::InjaError*>(&error);
      throw UserError("{}: the record does not fit {}: {}. Its fields are {:.200}", location, name,
                      inja_error != nullptr ? inja_error->message : error.what(), join(fields));
    }
  };
} catch (const inja::InjaError& error) {
  throw UserError("{} is not a valid template: {}, at column {}", name, error.message,
                  error.location.column);
} catch (const json::exception& error) {
  throw UserError("{} is not a valid template: {}", name, error.what());
}

}  // namespace tandem::eval
