#include "tandem/tools/translate/translate.h"

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/tokenizer/utf8.h"
#include "tandem/tools/translate/scripts.h"
#include "tandem/train/config/recipe.h"

namespace tandem::translate {
namespace {

const std::map<std::string, void (*)(const Strings&, const Devices&, RecipeBuilder&)> kScripts = {
    {"train.py", translate_gptj},
    {"run_t5_pretraining.py", translate_t5},
    {"run_trainer_tpu.py", translate_sahajbert},
    {"train_dist_apex.py", translate_stories}};

std::string get_file_name(const std::string& argument) {
  return argument.substr(argument.rfind('/') + 1);
}

// The process count in the arguments of horovodrun or mpirun.
std::optional<int64_t> parse_process_count(const Strings& launcher) {
  const Strings flags = {"-np", "-n", "--np", "--num-proc"};
  for (size_t i = 0; i + 1 < launcher.size(); ++i) {
    if (std::ranges::contains(flags, launcher[i])) return parse_integer(launcher[i + 1]);
  }
  return std::nullopt;
}

}  // namespace

int64_t get_device_count(const Devices& devices) {
  return devices.requested_count ? *devices.requested_count : devices.prompt_for_count();
}

Translation translate(const Strings& command, const Devices& devices) {
  for (const std::string& argument : command) {
    if (tokenizer::sanitize_utf8(argument) == argument) continue;
    throw UserError("'{}' is not UTF-8, which a recipe cannot contain; rename it",
                    tokenizer::sanitize_utf8(argument));
  }
  const auto script = std::ranges::find_if(command, [](const std::string& argument) {
    return kScripts.contains(get_file_name(argument));
  });
  if (script == command.end()) {
    throw UserError(
        "the command names none of train.py, run_t5_pretraining.py, train_dist_apex.py and "
        "run_trainer_tpu.py; pass one of them, followed by its arguments as separate shell words");
  }
  RecipeBuilder builder;
  Devices resolved_devices = devices;
  if (const Strings launcher(command.begin(), script); !launcher.empty()) {
    if (!resolved_devices.requested_count)
      resolved_devices.requested_count = parse_process_count(launcher);
    builder.add_warning(quote(join(launcher, " ")), "Tandem needs no launcher");
  }
  const std::string name = get_file_name(*script);
  kScripts.at(name)({script + 1, command.end()}, resolved_devices, builder);

  const std::string recipe = builder.to_yaml("Translated from a command line of " + name + ".");
  train::parse_recipe(recipe, "the recipe for " + name, {});
  return {recipe, builder.warnings()};
}

}  // namespace tandem::translate
