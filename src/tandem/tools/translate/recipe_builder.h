#pragma once

#include <filesystem>
#include <string>

#include <nlohmann/json.hpp>

#include "tandem/core/options.h"

namespace tandem::translate {

// Builds a recipe. Values stay typed until they are written, so a string cannot inject YAML.
class RecipeBuilder {
 public:
  using Value = nlohmann::ordered_json;

  // Sets a recipe's top-level key. Maps are merged, and a null value omits its key.
  void add(const std::string& key, const Value& value);
  // User-supplied text in `subject` or `message` must have been escaped with `quote`.
  void add_warning(const std::string& subject, const std::string& message);

  const Strings& warnings() const { return warnings_; }
  std::string to_yaml(const std::string& title) const;

 private:
  Value recipe_;
  Strings warnings_;
};

// Returns `text` as a single-line ASCII string literal.
std::string quote(const std::string& text);

// Escapes `path` so that a recipe does not expand a leading `~` or `$`.
std::string escape_path(const std::filesystem::path& path);
// Like `escape_path`, but also escapes wildcards, for the literal part of a glob.
std::string escape_glob(const std::filesystem::path& path);

// Multiplies user-supplied counts. Throws UserError on overflow or if a count is below 1.
int64_t multiply_counts(std::initializer_list<int64_t> counts);

}  // namespace tandem::translate
