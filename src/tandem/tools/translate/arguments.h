// Parses a command line as Python's argparse does.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tandem/core/options.h"
#include "tandem/tools/translate/recipe_builder.h"

namespace tandem::translate {

struct Flag {
  enum class Kind {
    kSwitch,   // store_true
    kBoolean,  // HfArgumentParser's, which may have a value
    kInteger,
    kIntegers,  // one or more
    kNumber,
    kString,
    kStrings  // one or more
  };

  std::string name;  // without dashes in front for a positional argument
  Kind kind;
  RecipeBuilder::Value default_value;  // null for None
  Strings choices;
};

class ParsedArguments {
 public:
  // Accepts `--name=value` and any unambiguous prefix of a flag. If a flag is repeated, its last
  // value is used.
  ParsedArguments(std::vector<Flag> flags, const Strings& arguments);

  // The value or the default.
  const RecipeBuilder::Value& operator[](const std::string& name) const;

  // Adds a warning for the flags in `names` that were passed, with the `reason` why the recipe
  // omits them.
  void warn_if_set(const Strings& names, const std::string& reason, RecipeBuilder& builder) const;

 private:
  const Flag& find(const std::string& name) const;

  std::vector<Flag> flags_;
  RecipeBuilder::Value values_ = RecipeBuilder::Value::object();
};

std::optional<int64_t> parse_integer(std::string text);

}  // namespace tandem::translate
