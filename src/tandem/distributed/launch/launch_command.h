#pragma once

#include "tandem/distributed/options.h"

namespace tandem::distributed {

// The mpirun arguments that start `command` as the ranks that `options` specify. The NAME=VALUE
// entries of `environment` that Tandem reads are forwarded to other hosts; only their names appear
// in the arguments.
Strings make_mpirun_arguments(const ParallelOptions& options, const Strings& environment,
                              const Strings& command);

}  // namespace tandem::distributed
