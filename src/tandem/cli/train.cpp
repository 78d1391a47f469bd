#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/cli/train_job.h"
#include "tandem/core/error.h"
#include "tandem/train/dry_run.h"

namespace tandem::cli {

void add_train_command(CLI::App& app) {
  struct Arguments : TrainRequest {
    bool allow_changes = false, restart = false, options = false, schema = false, dry_run = false;
  };
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* command = app.add_subcommand("train", "Train from a recipe, or resume its run");
  command->add_option("recipe", arguments->recipe, "A YAML file");
  command->add_option("overrides", arguments->overrides, "key.path=value ...");
  CLI::Option* allow = command->add_flag("--allow-changes", arguments->allow_changes,
                                         "Resume although the recipe or the data has changed");
  command
      ->add_flag("--restart", arguments->restart,
                 "Move the previous run to a subdirectory and start over")
      ->excludes(allow);
  command->add_flag(
      "--dry-run", arguments->dry_run,
      "Print each rank's parameter count, memory and network traffic, without training");
  command->add_flag("--options", arguments->options, "List a recipe's options");
  command->add_flag("--schema", arguments->schema, "Print a recipe's JSON Schema, for editors");

  command->callback([arguments] {
    if (arguments->options) {
      std::cout << train::Recipe().bind_options().to_markdown_table();
      return;
    }
    if (arguments->schema) {
      std::cout << train::Recipe().bind_options().to_json_schema();
      return;
    }
    if (arguments->dry_run) {
      const auto [report, fits] = train::estimate_resources(read_recipe(*arguments));
      std::cout << report << std::flush;
      if (!fits) throw UserError("the run does not fit in the memory of a rank");
      return;
    }
    if (arguments->allow_changes) arguments->start_mode = train::StartMode::kAllowChanges;
    if (arguments->restart) arguments->start_mode = train::StartMode::kRestart;
    if (const int status = run_training(*arguments)) throw CLI::RuntimeError(status);
  });
}

}  // namespace tandem::cli
