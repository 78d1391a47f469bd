#pragma once

#include <map>
#include <string>

namespace tandem {

// The value that `name` maps to in an option's table of `names`.
template <typename Names>
auto parse_option_value(const Names& names, const std::string& name) {
  return std::map(names.begin(), names.end()).at(name);
}

}  // namespace tandem
