#include "tandem/cli/ranks.h"

#include <iostream>

#include "tandem/cli/failure.h"
#include "tandem/distributed/job.h"
#include "tandem/distributed/launch/launcher_protocol.h"
#include "tandem/io/file.h"
#include "tandem/logging/progress.h"
#include "tandem/runtime/device.h"
#include "tandem/runtime/runtime.h"

namespace tandem::cli {
namespace {

using distributed::Event;

int print_result(const distributed::LaunchResult& result) {
  std::cout << result.output << std::flush;
  return result.status;
}

// The terminal width is appended as the last worker argument.
int launch_ranks(const RankCommand& command, Strings worker_arguments,
                 const distributed::ParallelOptions& options) {
  Strings program = command.arguments,
          restart_arguments = command.make_restart_arguments(worker_arguments);
  program.insert(program.begin(), read_symlink(io::Path("/proc/self/exe")));
  for (Strings* arguments : {&worker_arguments, &restart_arguments})
    arguments->push_back(std::to_string(logging::get_terminal_columns()));
  runtime::catch_stop_signals();
  return print_result(distributed::launch(
      options, {program, worker_arguments, restart_arguments, runtime::get_stop_signal}));
}

// Returns once every rank has finished. A failure on any of them ends the process.
distributed::LaunchResult run_rank_job(distributed::Job& job,
                                       const std::function<RankJob()>& load_job) {
  try {
    const RankJob rank_job = load_job();
    job.set_timeouts(rank_job.parallel);
    runtime::set_thread_count(job.bind_to_cores(rank_job.threads));
    const auto result = rank_job.run(job.size() > 1 ? &job : nullptr);
    job.finish(result.status);
    return result;
  } catch (const std::exception&) {
    job.fail(translate_current_exception());
  }
}

void disable_logging() {
  logging::redirect_log([](const std::string&) {}, 0);
}

// Runs as a rank of `launch_ranks`, which prints the results and returns the exit status.
void run_under_builtin_launcher(const RankCommand& command) {
  distributed::Job job({[](const distributed::Failure& failure) {
                          distributed::send_event(
                              {failure.is_rank_lost ? Event::kRankLost : Event::kFailed,
                               failure.message, failure.status});
                        },
                        std::_Exit});
  const auto result = run_rank_job(job, [&] {
    Strings worker_arguments = distributed::receive_worker_arguments(job);
    if (job.rank() == 0) {
      logging::redirect_log(
          [](const std::string& text) { distributed::send_event({Event::kLog, text}); },
          std::stoi(worker_arguments.back()));
      runtime::set_handlers_installed_callback([] { distributed::send_event({Event::kTraining}); });
    } else {
      disable_logging();
    }
    worker_arguments.pop_back();
    return command.make_job(worker_arguments);
  });
  if (job.rank() == 0) distributed::send_event({Event::kDone, result.output, result.status});
}

// Runs as a rank of the user's mpirun or srun.
int run_under_external_launcher(const RankCommand& command) {
  distributed::Job job(
      {[](const distributed::Failure& failure) { std::cerr << "error: " + failure.message + '\n'; },
       std::_Exit});
  if (job.rank() != 0) disable_logging();
  const auto result = run_rank_job(job, [&] {
    RankJob rank_job = command.make_job(command.make_worker_arguments());
    distributed::validate_launcher_options(rank_job.parallel, job.size());
    return rank_job;
  });
  return job.rank() == 0 ? print_result(result) : result.status;
}

}  // namespace

int run_on_ranks(const RankCommand& command) {
  if (io::get_env(distributed::kLaunchedVariable)) {
    run_under_builtin_launcher(command);
    return 0;
  }
  const auto rank_count = distributed::get_launched_world_size();
  if (rank_count > 1) return run_under_external_launcher(command);

  const Strings worker_arguments = command.make_worker_arguments();
  const RankJob rank_job = command.make_job(worker_arguments);
  if (rank_count) distributed::validate_launcher_options(rank_job.parallel, *rank_count);
  if (distributed::needs_launch(rank_job.parallel))
    return launch_ranks(command, worker_arguments, rank_job.parallel);
  return print_result(rank_job.run(nullptr));
}

}  // namespace tandem::cli
