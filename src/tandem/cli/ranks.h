#pragma once

#include "tandem/distributed/launch/launch.h"
#include "tandem/distributed/transport.h"

namespace tandem::cli {

struct RankJob {
  distributed::ParallelOptions parallel;
  std::optional<int64_t> threads;
  // Its argument is null for a single process.
  std::function<distributed::LaunchResult(distributed::Transport*)> run;
};

// A command, serialized as a list of strings that can be sent to ranks on other hosts.
struct RankCommand {
  Strings arguments;  // the `tandem` arguments that lead to this same call
  std::function<Strings()> make_worker_arguments;
  std::function<RankJob(const Strings& worker_arguments)> make_job;
  std::function<Strings(const Strings& worker_arguments)> make_restart_arguments = std::identity();
};

// Runs `command` in this process, on ranks that it launches, or as one rank of a launcher. Prints
// the result, and returns the exit status.
int run_on_ranks(const RankCommand& command);

}  // namespace tandem::cli
