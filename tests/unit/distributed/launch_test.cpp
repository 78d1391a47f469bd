#include <gmock/gmock.h>

#include <map>
#include <numeric>
#include <random>
#include <set>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/distributed/cpu_affinity.h"
#include "tandem/distributed/launch/launch_command.h"

namespace tandem::distributed {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::ThrowsMessage;

// 32 cores that alternate between two sockets; CPU n + 32 is the second thread of CPU n's core.
Core get_test_core(int cpu) { return {cpu % 2, cpu % 32}; }

std::vector<int> make_cpu_range(int count) {
  std::vector<int> cpus(count);
  std::ranges::iota(cpus, 0);
  return cpus;
}

TEST(Cores, RanksGetEqualDisjointCoreSetsWithinTheMask) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 200; ++trial) {
    std::vector<int> mask;
    std::ranges::sample(make_cpu_range(64), std::back_inserter(mask), 1 + random() % 64, random);
    std::set<int> cores;
    for (const int cpu : mask) cores.insert(cpu % 32);
    const int rank_count = 1 + random() % 12;
    std::map<int, int> owners;
    for (int rank = 0; rank < rank_count; ++rank) {
      const CoreAssignment assignment =
          assign_cores(std::vector(rank_count, mask), rank, std::nullopt, get_test_core);
      EXPECT_EQ(assignment.thread_count, std::max<int>(1, cores.size() / rank_count));
      EXPECT_EQ(assignment.cpus.empty(), rank_count > std::ssize(cores));
      EXPECT_THAT(assignment.cpus, testing::IsSubsetOf(mask));
      for (const int cpu : assignment.cpus)
        EXPECT_EQ(owners.emplace(cpu % 32, rank).first->second, rank);
    }
    EXPECT_EQ(owners.size(), cores.size() / rank_count * rank_count);
  }
}

TEST(Cores, ARankStaysOnOneSocket) {
  const CoreAssignment assignment =
      assign_cores(std::vector(2, make_cpu_range(64)), 1, std::nullopt, get_test_core);
  EXPECT_EQ(assignment.cpus.size(), 32);
  for (const int cpu : assignment.cpus) EXPECT_EQ(get_test_core(cpu).socket, 1);
}

TEST(Cores, RespectsLauncherBindingAndCpuQuota) {
  const std::vector<std::vector<int>> bound = {{0, 2, 4, 6}, {0, 2, 4, 6}, {1, 3, 5, 7}};
  EXPECT_THAT(assign_cores(bound, 1, std::nullopt, get_test_core).cpus, ElementsAre(4, 6));
  EXPECT_EQ(assign_cores(bound, 2, std::nullopt, get_test_core).thread_count, 4);
  EXPECT_EQ(assign_cores(bound, 2, 6.5, get_test_core).thread_count, 2);
  EXPECT_EQ(assign_cores(bound, 2, 0.5, get_test_core).thread_count, 1);
  EXPECT_THAT(assign_cores({{0, 1}, {1, 2}}, 0, std::nullopt, get_test_core).cpus, IsEmpty());
}

std::string make_command_line(const ParallelOptions& options, const Strings& environment = {}) {
  return join(make_mpirun_arguments(options, environment, {"tandem"}), " ");
}

TEST(Mpirun, RanksAreSpreadOverTheHosts) {
  EXPECT_THAT(make_command_line({.hosts = {"a", "b"}}), HasSubstr("-n 2 --host a:1,b:1 "));
  EXPECT_THAT(make_command_line({.processes = 5, .hosts = {"a", "b"}}),
              HasSubstr("-n 5 --host a:3,b:2 "));
  EXPECT_THAT([] { make_command_line({.processes = 1, .hosts = {"a", "b"}}); },
              ThrowsMessage<UserError>(HasSubstr("fewer than the 2")));
  for (const char* host : {"", "a,b", "a:4", "me@a", "-v"}) {
    EXPECT_THAT([&] { make_command_line({.hosts = {host}}); },
                ThrowsMessage<UserError>(HasSubstr("bare names")));
  }
}

TEST(Mpirun, VariablesAreForwardedByName) {
  const std::string line = make_command_line(
      {.hosts = {"a"}},
      {"HF_TOKEN=secret", "AWS_SECRET_ACCESS_KEY=secret", "EDITOR=vi", "NCCL_SOCKET_IFNAME=eth1"});
  EXPECT_THAT(line, HasSubstr("-x HF_TOKEN -x AWS_SECRET_ACCESS_KEY -x NCCL_SOCKET_IFNAME tandem"));
  EXPECT_THAT(line, Not(HasSubstr("secret")));
}

TEST(Mpirun, WandbSettingsAreForwarded) {
  EXPECT_THAT(make_command_line({.hosts = {"a"}},
                                {"WANDB_MODE=offline", "WANDB_BASE_URL=http://localhost"}),
              HasSubstr("-x WANDB_MODE -x WANDB_BASE_URL tandem"));
}

}  // namespace
}  // namespace tandem::distributed
