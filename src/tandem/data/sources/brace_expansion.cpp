#include "tandem/data/sources/brace_expansion.h"

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <ranges>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::data {
namespace {

using Alternatives = std::vector<std::string>;

constexpr size_t kMaxNames = 1'000'000;

void validate_name_count(size_t count, const std::string& location) {
  if (count <= kMaxNames) return;
  throw UserError("{}: the braces expand to more than {} names; check the range", location,
                  format_integer(kMaxNames));
}

std::optional<int64_t> parse_integer(std::string_view digits) {
  uint32_t number = 0;
  const char* const end = std::to_address(digits.end());
  const auto result = std::from_chars(std::to_address(digits.begin()), end, number);
  return result.ec == std::errc() && result.ptr == end ? std::optional(number) : std::nullopt;
}

// Expands the text between a pair of braces. Returns an empty vector if `body` is neither a list
// nor a range.
Alternatives expand_brace_body(std::string_view body, const std::string& location) {
  Alternatives alternatives;
  if (body.contains(',')) {
    for (const auto alternative : std::views::split(body, ','))
      alternatives.emplace_back(alternative.begin(), alternative.end());
    return alternatives;
  }
  const size_t dots_offset = body.find("..");
  if (dots_offset == std::string_view::npos) return alternatives;
  const std::string_view first_text = body.substr(0, dots_offset),
                         last_text = body.substr(dots_offset + 2);
  const auto first = parse_integer(first_text), last = parse_integer(last_text);
  if (!first || !last) return alternatives;
  const auto is_zero_padded = [](std::string_view digits) {
    return digits.size() > 1 && digits[0] == '0';
  };
  const size_t width = is_zero_padded(first_text) || is_zero_padded(last_text)
                           ? std::max(first_text.size(), last_text.size())
                           : 1;
  validate_name_count(std::abs(*last - *first) + 1, location);
  for (int64_t step = *first <= *last ? 1 : -1, number = *first; number != *last + step;
       number += step) {
    alternatives.push_back(std::format("{:0{}}", number, width));
  }
  return alternatives;
}

}  // namespace

Alternatives expand_braces(const std::string& text, const std::string& location) {
  Alternatives names = {""};
  for (std::string_view rest = text; !rest.empty();) {
    const size_t close = std::min(rest.find('}'), rest.size()), open = rest.rfind('{', close);
    Alternatives alternatives;
    if (close < rest.size() && open < close)
      alternatives = expand_brace_body(rest.substr(open + 1, close - open - 1), location);
    const std::string_view prefix = rest.substr(0, alternatives.empty() ? close + 1 : open);
    if (alternatives.empty()) alternatives = {""};
    validate_name_count(names.size() * alternatives.size(), location);
    Alternatives expanded_names;
    for (const std::string& name : names) {
      for (const std::string& alternative : alternatives)
        expanded_names.push_back(std::format("{}{}{}", name, prefix, alternative));
    }
    names = std::move(expanded_names);
    rest.remove_prefix(std::min(close + 1, rest.size()));
  }
  return names;
}

}  // namespace tandem::data
