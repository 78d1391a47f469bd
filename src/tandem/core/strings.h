// String helpers.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tandem {

using Strings = std::vector<std::string>;

std::string join(const std::vector<std::string>& items, std::string_view separator = ", ");

// The candidate that `word` is most likely a misspelling of, or "" if none is close.
std::string find_closest_match(std::string_view word, const std::vector<std::string>& candidates);

// Both convert ASCII letters only.
std::string to_lower(std::string_view text);
bool equals_ignore_case(std::string_view a, std::string_view b);

// An empty `pattern` matches nothing.
std::string replace_all(std::string_view text, std::string_view pattern,
                        std::string_view replacement);

std::string to_base64(std::string_view bytes);
// Throws UserError for text that is not base64.
std::string from_base64(std::string_view text);

// "1,234,567"
std::string format_integer(int64_t number);

// "1.5 GiB"
std::string format_bytes(double bytes);

}  // namespace tandem
