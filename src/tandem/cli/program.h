#pragma once

namespace tandem::cli {

// The entry point of `tandem`: runs the command, prints any error, and returns the exit status.
int run(int argc, char** argv);

}  // namespace tandem::cli
