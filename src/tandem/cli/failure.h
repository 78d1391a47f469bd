#pragma once

#include "tandem/distributed/job_failure.h"

namespace tandem::cli {

// The message and the exit status for the exception that is being handled.
distributed::Failure translate_current_exception();

}  // namespace tandem::cli
