#include "tandem/cli/program.h"

#include <spdlog/spdlog.h>

#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/cli/failure.h"
#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/logging/progress.h"
#include "tandem/runtime/runtime.h"

namespace tandem::cli {
namespace {

int run_command(int argc, char** argv) {
  CLI::App app("Trains transformers from Hugging Face files and your own text.", "tandem");
  app.set_version_flag("--version", "tandem " TANDEM_VERSION);
  app.require_subcommand(1);
  for (const auto add :
       {add_train_command, add_generate_command, add_eval_command, add_tokenize_command,
        add_train_tokenizer_command, add_prepare_command, add_export_command, add_report_command,
        add_bench_command, add_doctor_command, add_translate_command, add_completion_command}) {
    add(app);
  }
  if constexpr (TANDEM_SWARM) add_swarm_command(app);
  try {
    app.parse(argc, argv);
  } catch (const CLI::RuntimeError& exit) {
    return exit.get_exit_code();
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    if (const auto chosen = app.get_subcommands(); !chosen.empty()) {
      throw UserError("{}; see `tandem {} --help`", error.what(), chosen[0]->get_name());
    }
    std::vector<std::string> names;
    for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
    throw UserError(
        "{}; the commands are {}",
        argc > 1 ? std::format("'{}' is not a command", argv[1]) : "no command is given",
        join(names));
  }
  if (!std::cout.flush()) throw std::runtime_error("cannot write the result to stdout");
  return 0;
}

}  // namespace

int run(int argc, char** argv) {
  try {
    const runtime::Runtime runtime;
    logging::log_to_stderr();
    return run_command(argc, argv);
  } catch (const std::exception&) {
    const distributed::Failure failure = translate_current_exception();
    spdlog::error("error: {}", failure.message);
    return failure.status;
  }
}

}  // namespace tandem::cli
