#include "tandem/distributed/cpu_affinity.h"

#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <format>
#include <fstream>
#include <map>

#include "tandem/core/cgroups.h"

namespace tandem::distributed {
namespace {

namespace fs = std::filesystem;

std::optional<double> read_cgroup_quota(const fs::path& directory, bool is_cgroup_v2) {
  double quota = 0, period = 0;  // no limit is written as "max" or -1
  if (is_cgroup_v2) {
    std::ifstream(directory / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(directory / "cpu.cfs_quota_us") >> quota;
    std::ifstream(directory / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::optional(quota / period) : std::nullopt;
}

}  // namespace

Core get_core(int cpu) {
  const fs::path directory = std::format("/sys/devices/system/cpu/cpu{}/topology", cpu);
  Core core{0, cpu};
  std::ifstream(directory / "physical_package_id") >> core.socket;
  std::ifstream(directory / "thread_siblings_list") >> core.first_cpu;
  return core;
}

std::optional<double> read_cpu_quota() {
  std::optional<double> min_quota;
  for (const auto& [directory, is_v2] : list_cgroups("cpu")) {
    const auto quota = read_cgroup_quota(directory, is_v2);
    if (quota && (!min_quota || quota < min_quota)) min_quota = quota;
  }
  return min_quota;
}

CoreAssignment assign_cores(const std::vector<std::vector<int>>& allowed_cpus, int local_rank,
                            std::optional<double> quota,
                            const std::function<Core(int)>& find_core) {
  const std::vector<int>& local_cpus = allowed_cpus[local_rank];
  std::map<Core, std::vector<int>> cores;
  for (const int cpu : local_cpus) cores[find_core(cpu)].push_back(cpu);

  // The number of ranks that may use these cores, and this rank's index among them.
  int sharing_rank_count = 0, position = 0;
  bool has_same_affinity = true;
  for (int rank = 0; rank < std::ssize(allowed_cpus); ++rank) {
    if (std::ranges::find_first_of(allowed_cpus[rank], local_cpus) == allowed_cpus[rank].end())
      continue;
    ++sharing_rank_count;
    position += rank < local_rank ? 1 : 0;
    has_same_affinity = has_same_affinity && allowed_cpus[rank] == local_cpus;
  }

  // Ranks run synchronously, so an extra core on one of them would not help.
  const int cores_per_rank = std::ssize(cores) / std::max(sharing_rank_count, 1);
  const int quota_per_rank =
      quota ? static_cast<int>(*quota / std::ssize(allowed_cpus)) : cores_per_rank;
  CoreAssignment assignment{.thread_count = std::max(1, std::min(cores_per_rank, quota_per_rank))};
  if (!has_same_affinity || cores_per_rank == 0) return assignment;
  auto core = std::next(cores.begin(), position * std::ssize(cores) / sharing_rank_count);
  for (int i = 0; i < cores_per_rank; ++i, ++core) {
    assignment.cpus.insert(assignment.cpus.end(), core->second.begin(), core->second.end());
  }
  return assignment;
}

void set_process_affinity(const std::vector<int>& cpus) {
  cpu_set_t mask{};
  for (const int cpu : cpus) CPU_SET(cpu, &mask);
  for (const auto& thread : fs::directory_iterator("/proc/self/task")) {
    ::sched_setaffinity(std::stoi(thread.path().filename()), sizeof mask, &mask);
  }
}

}  // namespace tandem::distributed
