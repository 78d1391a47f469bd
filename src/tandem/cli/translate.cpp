#include "tandem/tools/translate/translate.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/core/error.h"
#include "tandem/io/file.h"

namespace tandem::cli {
namespace {

int64_t prompt_device_count() {
  int64_t count = 0;
  if (::isatty(STDIN_FILENO) != 0) {
    std::cerr << "How many devices does the script run on, over all machines? ";
    std::cin >> count;
  }
  if (count > 0) return count;
  throw UserError(
      "the script's batch size is per device; pass the total number of devices, over all machines, "
      "as --devices N");
}

}  // namespace

void add_translate_command(CLI::App& app) {
  struct Arguments {
    std::optional<int64_t> device_count;
    std::string output;
  };
  const auto arguments = std::make_shared<Arguments>();
  CLI::App* command =
      app.add_subcommand("translate", "Convert a training script's command line to a recipe");
  command->usage("tandem translate [OPTIONS] SCRIPT ARGS...");
  command->footer(
      "SCRIPT is train.py, run_t5_pretraining.py, train_dist_apex.py or run_trainer_tpu.py.");
  command->allow_extras();
  // CLI11 passes the arguments after `--` to the parent command.
  command->preparse_callback([&app](size_t) { app.allow_extras(); });
  command
      ->add_option("--devices", arguments->device_count,
                   "Total number of devices that the script runs on")
      ->check(CLI::Range(1, 1'000'000));
  command->add_option("--output", arguments->output, "A new file for the recipe; by default stdout")
      ->check(CLI::NonexistentPath);

  command->callback([arguments, command, &app] {
    Strings script_arguments = command->remaining();
    for (const std::string& argument : app.remaining()) {
      if (argument != "--") script_arguments.push_back(argument);
    }
    const translate::Translation result =
        translate::translate(script_arguments, {arguments->device_count, prompt_device_count});
    if (arguments->output.empty()) {
      std::cout << result.recipe;
    } else {
      io::write_file(arguments->output, result.recipe);
    }
    // On a terminal, the recipe's comments have already shown the warnings.
    if (arguments->output.empty() && ::isatty(STDOUT_FILENO) != 0) return;
    for (const std::string& warning : result.warnings) spdlog::info("{}", warning);
  });
}

}  // namespace tandem::cli
