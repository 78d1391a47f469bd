// Translates the command line of another project's training script to a recipe.
#pragma once

#include <functional>
#include <optional>
#include <string>

#include "tandem/core/options.h"

namespace tandem::translate {

struct Devices {
  // The total device count over all machines, if the user specified it.
  std::optional<int64_t> requested_count;
  // Called if the command line does not specify the count either.
  std::function<int64_t()> prompt_for_count;
};

struct Translation {
  std::string recipe;  // valid YAML, with the warnings as comments
  Strings warnings;    // what was omitted or changed, and why
};

// `command` is a script's name and its arguments, optionally preceded by a launcher's command.
Translation translate(const Strings& command, const Devices& devices);

}  // namespace tandem::translate
