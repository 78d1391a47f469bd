// Partitions a host's cores among its ranks.
#pragma once

#include <compare>
#include <functional>
#include <optional>
#include <vector>

namespace tandem::distributed {

// The hardware threads of one core compare equal, and the cores of one socket sort together.
struct Core {
  int socket, first_cpu;
  auto operator<=>(const Core&) const = default;
};
Core get_core(int cpu);

// This process's cgroup CPU quota, as a number of CPUs.
std::optional<double> read_cpu_quota();

struct CoreAssignment {
  int thread_count = 1;
  std::vector<int> cpus;  // exclusive to this rank; empty if the cores cannot be partitioned
};

// `allowed_cpus` is the CPU affinity of each rank on the host.
CoreAssignment assign_cores(const std::vector<std::vector<int>>& allowed_cpus, int local_rank,
                            std::optional<double> quota, const std::function<Core(int)>& find_core);

// Sets the affinity of all current and future threads of this process to `cpus`.
void set_process_affinity(const std::vector<int>& cpus);

}  // namespace tandem::distributed
