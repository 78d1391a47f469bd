#pragma once

#include <sys/types.h>

#include <array>
#include <chrono>
#include <optional>

#include "tandem/core/options.h"

namespace tandem::distributed {

// A running mpirun, with pipes to its three streams.
//
// On SIGINT and SIGTERM, mpirun kills its ranks before they can save. It therefore runs in its own
// session, where Ctrl-C does not reach it, with both signals blocked. SIGHUP aborts it, and is sent
// when this process dies.
class Mpirun {
 public:
  Mpirun(const Strings& arguments, const Strings& environment);
  Mpirun(const Mpirun&) = delete;
  Mpirun& operator=(const Mpirun&) = delete;
  // Kills the remaining processes of its session, such as an ssh to an unreachable host.
  ~Mpirun();

  // Transfers pipe data, waiting at most `timeout`. Once mpirun has exited, returns its status in
  // the shell's convention (128 + the signal number if it was killed).
  std::optional<int> poll(std::chrono::milliseconds timeout);
  void abort() const;

  std::string input;           // still to be written
  std::string output, errors;  // read so far

 private:
  bool transfer_pipe_data(int timeout_ms);

  pid_t pid_ = -1;
  bool has_exited_ = false;
  std::array<int, 3> pipes_{};
};

}  // namespace tandem::distributed
