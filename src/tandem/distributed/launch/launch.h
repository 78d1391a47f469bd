// Starts a job's ranks and supervises them until the job ends.
#pragma once

#include <functional>

#include "tandem/distributed/options.h"

namespace tandem::distributed {

// Whether `options` require a launcher: multiple processes, other hosts or restarts.
bool needs_launch(const ParallelOptions& options);

struct LaunchConfig {
  Strings command;  // of each rank, which then calls `receive_worker_arguments`
  Strings worker_arguments;
  Strings restart_worker_arguments;
  std::function<int()> get_stop_signal;  // the stop signal that this process received, or 0
};

struct LaunchResult {
  int status = 0;
  std::string output;  // for stdout
};

// Forwards rank 0's log output, and restarts the job as `options` allow. Throws if the job fails,
// with a UserError if the failure was one. SIGPIPE must be ignored.
LaunchResult launch(const ParallelOptions& options, const LaunchConfig& job);

}  // namespace tandem::distributed
