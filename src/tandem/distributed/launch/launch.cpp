#include "tandem/distributed/launch/launch.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <iostream>
#include <sstream>
#include <thread>
#include <utility>

#include "tandem/core/error.h"
#include "tandem/distributed/job_failure.h"
#include "tandem/distributed/launch/launch_command.h"
#include "tandem/distributed/launch/launch_process.h"
#include "tandem/distributed/launch/launcher_protocol.h"

namespace tandem::distributed {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr Seconds kMinStartTimeout = 60s;
constexpr Seconds kShutdownTimeout = 2s;  // mpirun waits forever for an unreachable host
constexpr size_t kMaxStderrBytes = 8192;

// The outcome of one launch of the ranks.
struct LaunchAttempt {
  bool has_joined = false, has_started_training = false;
  Event final_event{Event::kRankLost};
};

// Parses mpirun's "... process rank 1 with PID 2 on node a exited on signal 9 (Killed)".
std::optional<Event> parse_rank_death(const std::string& stderr_text) {
  const size_t start = stderr_text.find("process rank ");
  int rank = 0, signal = 0;
  char host[256];
  if (start == std::string::npos) return std::nullopt;
  // NOLINTNEXTLINE(*-unchecked-string-to-number-conversion)
  if (std::sscanf(&stderr_text[start],
                  "process rank %d with PID %*d on node %255s exited on signal %d", &rank, host,
                  &signal) != 3) {
    return std::nullopt;
  }
  // A rank that receives a stop signal before training begins has nothing to save.
  if (signal == SIGINT || signal == SIGTERM || signal == SIGHUP || signal == SIGUSR1) {
    return Event{Event::kDone, "", 128 + signal};
  }
  return Event{
      Event::kRankLost,
      std::format("rank {} on {} died of signal {} ({}){}", rank, host, signal, ::strsignal(signal),
                  signal == SIGKILL ? ", which may mean that memory ran out" : "")};
}

// Removes the separator lines and blank lines around Open MPI's messages.
std::string format_mpirun_errors(const std::string& stderr_text) {
  std::istringstream lines(stderr_text);
  std::string text;
  for (std::string line; std::getline(lines, line);) {
    if (line.find_first_not_of("- \r") != std::string::npos) text += "\n  " + line;
  }
  return text;
}

// Processes the complete lines of the ranks' output, and returns the first event that ends the job.
std::optional<Event> process_events(Mpirun& mpirun, LaunchAttempt& attempt) {
  std::optional<Event> final_event;
  for (size_t size; (size = mpirun.output.find('\n') + 1) != 0; mpirun.output.erase(0, size)) {
    const std::string line = mpirun.output.substr(0, size);
    const auto event = decode_event(line);
    if (!event) {
      mpirun.errors += line;
    } else if (event->kind == Event::kLog) {
      std::cerr << event->text;
    } else if (event->kind == Event::kJoined) {
      attempt.has_joined = true;
    } else if (event->kind == Event::kTraining) {
      attempt.has_started_training = true;
    } else if (!final_event) {
      final_event = event;
    }
  }
  mpirun.errors.erase(0, std::max(mpirun.errors.size(), kMaxStderrBytes) - kMaxStderrBytes);
  return final_event;
}

LaunchAttempt run_once(const ParallelOptions& options, const LaunchConfig& job,
                       const Strings& worker_arguments) {
  Strings environment = {std::string(kLaunchedVariable) + "=1"};
  for (char** variable = environ; *variable != nullptr; ++variable) {
    environment.emplace_back(*variable);
  }
  Mpirun mpirun(make_mpirun_arguments(options, environment, job.command), environment);
  mpirun.input = encode_worker_arguments(worker_arguments);

  const Seconds start_timeout = std::max(kMinStartTimeout, Seconds(options.timeout));
  Clock::time_point reference_time =
      Clock::now();  // the launch time, and later the time of the final event
  LaunchAttempt attempt;
  std::optional<Event> final_event;
  std::optional<int> status;
  bool is_stop_requested = false;
  while (!status && (!final_event || Clock::now() - reference_time < kShutdownTimeout)) {
    status = mpirun.poll(20ms);
    const auto event = process_events(mpirun, attempt);
    if (final_event) continue;
    final_event = event;
    const int signal = job.get_stop_signal();
    if (attempt.has_joined) {
      if (signal != 0 && !std::exchange(is_stop_requested, true)) mpirun.input += '\n';
    } else if (!final_event && (signal != 0 || Clock::now() - reference_time > start_timeout)) {
      mpirun.abort();
      final_event =
          signal != 0
              ? Event{Event::kDone, "", 128 + signal}
              : Event{Event::kRankLost,
                      std::format("the ranks did not all start within {:g} s{}",
                                  start_timeout.count(), format_mpirun_errors(mpirun.errors))};
    }
    if (final_event) reference_time = Clock::now();
  }

  // When a rank dies, the other ranks see only a communication failure, so prefer mpirun's report.
  const auto rank_death = parse_rank_death(mpirun.errors);
  if (rank_death && (!final_event || final_event->kind == Event::kRankLost))
    final_event = rank_death;
  attempt.final_event = final_event.value_or(Event{
      Event::kRankLost,
      std::format("{}; mpirun ended with status {}{}",
                  attempt.has_joined ? "the job ended unexpectedly" : "the ranks did not start",
                  status.value_or(0), format_mpirun_errors(mpirun.errors))});
  return attempt;
}

}  // namespace

bool needs_launch(const ParallelOptions& options) {
  return options.processes > 1 || !options.hosts.empty() || options.max_restarts > 0;
}

LaunchResult launch(const ParallelOptions& options, const LaunchConfig& job) {
  bool has_joined = false, has_started_training = false;
  for (int64_t restart_count = 0;; ++restart_count) {
    const LaunchAttempt attempt = run_once(
        options, job, has_started_training ? job.restart_worker_arguments : job.worker_arguments);
    const Event& final_event = attempt.final_event;
    has_joined = has_joined || attempt.has_joined;
    has_started_training = has_started_training || attempt.has_started_training;
    const int signal = job.get_stop_signal();
    if (final_event.kind == Event::kDone) {
      return {final_event.status != 0 && signal != 0 ? 128 + signal : final_event.status,
              final_event.text};
    }
    if (final_event.status == kUserErrorStatus) throw UserError("{}", final_event.text);
    // Until training begins, it is unknown whether the actions that only the first launch's
    // arguments request have been performed.
    const bool can_restart = has_started_training ||
                             (has_joined && job.worker_arguments == job.restart_worker_arguments);
    if (final_event.kind != Event::kRankLost || signal != 0 ||
        restart_count == options.max_restarts || !can_restart) {
      throw std::runtime_error(final_event.text);
    }
    spdlog::warn("{}\nrestarting from the last checkpoint (restart {} of {})", final_event.text,
                 restart_count + 1, options.max_restarts);
    std::this_thread::sleep_for(1s);  // for killed ranks to unlock the output directory
  }
}

}  // namespace tandem::distributed
