#pragma once

#include <string>
#include <vector>

namespace tandem::data {

// Expands `{a,b}` and `{008..127}` like a shell, but without nesting. Other braces are left
// unchanged. `location` identifies `text` in error messages.
std::vector<std::string> expand_braces(const std::string& text, const std::string& location);

}  // namespace tandem::data
