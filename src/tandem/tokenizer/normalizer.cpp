#include "tandem/tokenizer/normalizer.h"

#include <utf8proc.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/tokenizer/charsmap.h"
#include "tandem/tokenizer/pretokenizer.h"
#include "tandem/tokenizer/tokenizer_spec.h"
#include "tandem/tokenizer/utf8.h"

namespace tandem::tokenizer {
namespace {

using nlohmann::json;
using Step = std::function<std::string(std::string_view)>;
using CodePoints = std::vector<utf8proc_int32_t>;

bool is_ascii(char byte) { return (byte & 0x80) == 0; }

// Applies `transform` to each run of non-ASCII characters, including the preceding character, to
// which a combining mark may attach. The rest is copied.
template <typename Transform>
std::string transform_non_ascii(std::string_view text, const Transform& transform) {
  std::string result;
  result.reserve(text.size());
  CodePoints codes;
  while (true) {
    const size_t run = std::ranges::find_if_not(text, is_ascii) - text.begin();
    if (run == text.size()) return result += text;
    const size_t copied = run > 0 ? run - 1 : 0;
    result += text.substr(0, copied);
    text.remove_prefix(copied);
    codes.clear();
    while (codes.empty() || (!text.empty() && !is_ascii(text[0]))) {
      const Character character = decode_first_character(text);
      codes.push_back(static_cast<utf8proc_int32_t>(character.code));
      text.remove_prefix(character.size);
    }
    transform(codes);
    for (const utf8proc_int32_t code : codes) {
      utf8proc_uint8_t bytes[4];
      result.append(reinterpret_cast<char*>(bytes), utf8proc_encode_char(code, bytes));
    }
  }
}

// utf8proc's own function for this orders a run of marks in quadratic time.
void decompose(CodePoints& codes, bool compatible) {
  const auto options = utf8proc_option_t(UTF8PROC_DECOMPOSE | (compatible ? UTF8PROC_COMPAT : 0));
  CodePoints parts;
  parts.reserve(2 * codes.size());
  for (const utf8proc_int32_t code : codes) {
    utf8proc_int32_t buffer[18];  // U+FDFA has the longest decomposition.
    const auto size = utf8proc_decompose_char(code, buffer, std::size(buffer), options, nullptr);
    parts.insert(parts.end(), buffer, buffer + size);
  }
  const auto get_combining_class = [](auto code) {
    return utf8proc_get_property(code)->combining_class;
  };
  for (auto start = parts.begin(); start != parts.end();) {
    const auto end = std::ranges::find(start, parts.end(), 0, get_combining_class);
    if (end - start > 1) std::ranges::stable_sort(start, end, {}, get_combining_class);
    start = end == parts.end() ? end : end + 1;
  }
  codes = std::move(parts);
}

std::string normalize_unicode(std::string_view text, bool compatible, bool composed) {
  return transform_non_ascii(text, [&](CodePoints& codes) {
    decompose(codes, compatible);
    if (!composed) return;
    const auto options = utf8proc_option_t(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
    codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  });
}

std::string strip_accents(std::string_view text) {
  return transform_non_ascii(text, [](CodePoints& codes) {
    std::erase_if(codes, [](auto code) { return utf8proc_category_string(code)[0] == 'M'; });
  });
}

std::string lowercase(std::string_view text) {
  // The one letter whose lower case is two characters.
  std::string result =
      transform_non_ascii(replace_all(text, "\u0130", "i\u0307"), [](CodePoints& codes) {
        for (utf8proc_int32_t& code : codes) code = utf8proc_tolower(code);
      });
  for (char& c : result) c += c >= 'A' && c <= 'Z' ? 'a' - 'A' : 0;
  return result;
}

std::string replace_space_runs(std::string_view text, std::string_view replacement) {
  std::string result;
  for (size_t position = 0; (position = text.find("  ")) != std::string_view::npos;) {
    result.append(text.substr(0, position)).append(replacement);
    text.remove_prefix(std::min(text.find_first_not_of(' ', position), text.size()));
  }
  return result += text;
}

// Empty if the step is not implemented.
Step make_step(const json& step) {
  const std::string type = step.at("type");
  if (type == "Lowercase") return lowercase;
  if (type == "StripAccents") return strip_accents;
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    return [compatible = type[2] == 'K', composed = type.ends_with('C')](std::string_view text) {
      return normalize_unicode(text, compatible, composed);
    };
  }
  if (type == "Precompiled") {
    return Charsmap(from_base64(step.at("precompiled_charsmap").get<std::string>()));
  }
  if (type == "Strip") {
    const bool left = step.at("strip_left"), right = step.at("strip_right");
    return [left, right](std::string_view text) {
      if (right) text = text.substr(0, skip_spaces_left(text, text.size()));
      return std::string(left ? text.substr(skip_spaces_right(text, 0)) : text);
    };
  }
  if (type == "Prepend") {
    return [start = step.at("prepend").get<std::string>()](std::string_view text) {
      return text.empty() ? "" : start + std::string(text);
    };
  }
  if (type != "Replace") return {};
  const std::string pattern = step.at("pattern").value("String", ""), content = step.at("content");
  if (!pattern.empty()) {
    return
        [pattern, content](std::string_view text) { return replace_all(text, pattern, content); };
  }
  if (step.at("pattern").value("Regex", "") != " {2,}") return {};
  return [content](std::string_view text) { return replace_space_runs(text, content); };
}

}  // namespace

Normalizer::Normalizer(const std::vector<std::string>& steps) {
  for (const std::string& step : steps) {
    if (steps_.emplace_back(make_step(json::parse(step)))) continue;
    throw UserError("the normalizer {:.200} is not implemented; use a tokenizer like T5's", step);
  }
}

std::string Normalizer::operator()(std::string_view text) const {
  std::string result(text);
  for (const Step& step : steps_) result = step(result);
  return result;
}

std::string make_precompiled_step(std::string_view charsmap) {
  return json{{"type", "Precompiled"}, {"precompiled_charsmap", to_base64(charsmap)}}.dump();
}

}  // namespace tandem::tokenizer
