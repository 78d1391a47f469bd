#include "tandem/distributed/job.h"

#include <sched.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <cstdlib>

#include "tandem/core/error.h"
#include "tandem/distributed/cpu_affinity.h"
#include "tandem/io/file.h"

namespace tandem::distributed {
namespace {

// The positive integer that the environment variable's value starts with.
std::optional<int> get_env_count(const char* variable) {
  const auto count = std::strtol(io::get_env(variable).value_or("").c_str(), nullptr, 10);
  return count > 0 ? std::optional<int>(count) : std::nullopt;
}

// By default, mpirun binds each rank to a single core if the job has one or two ranks.
void warn_if_cores_unused(const Network& network) {
  cpu_set_t launcher_cpus{};
  ::sched_getaffinity(::getppid(), sizeof launcher_cpus, &launcher_cpus);
  const int64_t bound_cpu_count = std::ssize(network.local_cpus()[network.local_rank()]);
  if (get_env_count("OMPI_COMM_WORLD_SIZE") &&
      2 * bound_cpu_count * network.local_size() <= CPU_COUNT(&launcher_cpus)) {
    spdlog::warn("mpirun has bound each rank to {} of {} CPUs; pass it --bind-to none to use all",
                 bound_cpu_count, CPU_COUNT(&launcher_cpus));
  }
}

std::unique_ptr<Network> connect_to_launcher() {
  if (!io::get_env("PMIX_RANK")) {
    throw UserError(
        "this launcher provides no PMIx rendezvous for its {} tasks; use `srun --mpi=pmix`, or "
        "Open MPI 5's "
        "mpirun",
        get_launched_world_size().value_or(1));
  }
  return connect_network();
}

}  // namespace

std::optional<int> get_launched_world_size() {
  if (const auto world_size = get_env_count("OMPI_COMM_WORLD_SIZE")) return world_size;
  // A single Slurm task, such as a shell, may launch its own ranks.
  const auto task_count = get_env_count("SLURM_STEP_NUM_TASKS");
  return task_count > 1 ? task_count : std::nullopt;
}

void validate_launcher_options(const ParallelOptions& options, int world_size) {
  if (options.processes.value_or(world_size) != world_size) {
    throw UserError(
        "parallel.processes is {}, but the launcher started {}; make them agree, or set "
        "parallel.processes=auto",
        *options.processes, world_size);
  }
  if (!options.hosts.empty() || options.max_restarts > 0) {
    throw UserError("parallel.{} has no effect under mpirun or srun; remove it, or the launcher",
                    options.hosts.empty() ? "restarts" : "hosts");
  }
}

Job::Job(FailureHandlers handlers)
    : network_(connect_to_launcher()),
      watchdog_(*network_, std::move(handlers), ParallelOptions().timeout) {}

Job::~Job() {
  // The other ranks may be waiting for this one. The launcher notifies them of its exit.
  if (std::uncaught_exceptions() > 0) return;
  watchdog_.finish(0);
  network_->close();
}

void Job::set_timeouts(const ParallelOptions& options) {
  watchdog_.set_timeouts(options.timeout, options.progress_timeout.value_or(10 * options.timeout));
}

int Job::bind_to_cores(std::optional<int> requested_thread_count) {
  const CoreAssignment assignment =
      assign_cores(network_->local_cpus(), network_->local_rank(), read_cpu_quota(), get_core);
  warn_if_cores_unused(*network_);
  if (!requested_thread_count) requested_thread_count = get_env_count("OMP_NUM_THREADS");
  const int thread_count = requested_thread_count.value_or(assignment.thread_count);
  if (thread_count <= std::ssize(assignment.cpus)) set_process_affinity(assignment.cpus);
  if (thread_count > assignment.thread_count && size() > 1) {
    spdlog::warn(
        "each rank runs {} threads but has cores for {}, which is slow; train.threads and "
        "OMP_NUM_THREADS count one rank's threads",
        thread_count, assignment.thread_count);
  }
  return thread_count;
}

}  // namespace tandem::distributed
