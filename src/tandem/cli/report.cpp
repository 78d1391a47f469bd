#include <spdlog/spdlog.h>

#include <iostream>
#include <thread>

#include "tandem/cli/commands.h"
#include "tandem/core/error.h"
#include "tandem/io/file.h"
#include "tandem/runtime/runtime.h"
#include "tandem/tools/report/page.h"

namespace tandem::cli {
namespace {

using Clock = std::chrono::steady_clock;

struct ReportArguments {
  Strings runs;
  std::string output = "report.html";
  bool follow = false;
  int interval_seconds = 10;
};

void follow_runs(const ReportArguments& arguments) {
  spdlog::info("following, until Ctrl-C");
  runtime::catch_stop_signals();
  while (true) {
    const Clock::time_point next_refresh_time =
        Clock::now() + std::chrono::seconds(arguments.interval_seconds);
    while (Clock::now() < next_refresh_time && runtime::get_stop_signal() == 0)
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const bool is_last = runtime::get_stop_signal() != 0;
    try {
      io::write_file(arguments.output,
                     report::render_page(arguments.runs, is_last ? 0 : arguments.interval_seconds));
    } catch (const UserError& error) {
      spdlog::warn("{}", error.what());  // a restarting run briefly has no logs
    }
    if (is_last) return;
  }
}

void write_report(const ReportArguments& arguments) {
  const io::Path output = arguments.output;
  if (exists(output) && !report::is_report_page(io::MappedFile(output).bytes())) {
    throw UserError("{} exists and is not a report; choose another --output", arguments.output);
  }
  const std::string page =
      report::render_page(arguments.runs, arguments.follow ? arguments.interval_seconds : 0);
  io::make_directories(absolute(output).parent_path());
  io::write_file(output, page);
  std::cout << arguments.output << '\n' << std::flush;
  if (arguments.follow) follow_runs(arguments);
}

}  // namespace

void add_report_command(CLI::App& app) {
  const auto arguments = std::make_shared<ReportArguments>();
  CLI::App* command = app.add_subcommand("report", "Write one HTML page that compares runs");
  command->add_option("runs", arguments->runs, "The runs' output directories or URLs")->required();
  command->add_option("--output", arguments->output, "The HTML file to write")
      ->capture_default_str();
  CLI::Option* follow_option =
      command->add_flag("--follow", arguments->follow, "Keep the page up to date, until stopped");
  command->add_option("--every", arguments->interval_seconds, "Refresh interval, in seconds")
      ->capture_default_str()
      ->check(CLI::Range(1, 86400))
      ->needs(follow_option);
  command->callback([arguments] { write_report(*arguments); });
}

}  // namespace tandem::cli
