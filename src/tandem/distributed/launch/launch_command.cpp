#include "tandem/distributed/launch/launch_command.h"

#include <algorithm>
#include <array>
#include <filesystem>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"

namespace tandem::distributed {
namespace {

bool is_forwarded_variable(const std::string& name) {
  static constexpr std::array kPrefixes = {
      "TANDEM_", "HF_",      "HUGGINGFACE_",   "HUGGING_FACE_",
      "AWS_",    "GOOGLE_",  "CLOUD_STORAGE_", "STORAGE_EMULATOR_",
      "ARROW_",  "OMP_",     "SSL_CERT_",      "XDG_CACHE_HOME",
      "NCCL_",   "PYTORCH_", "WANDB_"};
  static constexpr std::array kSuffixes = {"_proxy", "_PROXY", "_CA_BUNDLE"};
  return std::ranges::any_of(kPrefixes, [&](auto part) { return name.starts_with(part); }) ||
         std::ranges::any_of(kSuffixes, [&](auto part) { return name.ends_with(part); });
}

// "a:2,b:1": the ranks spread as evenly as possible, with consecutive ranks on the same host.
std::string format_host_slots(const Strings& hosts, int64_t world_size) {
  const int64_t host_count = std::ssize(hosts);
  if (world_size < host_count) {
    throw UserError("parallel.processes is {}, fewer than the {} of parallel.hosts; raise it",
                    world_size, host_count);
  }
  Strings parts;
  for (int64_t i = 0; i < host_count; ++i) {
    const std::string& host = hosts[i];
    const auto is_host_character = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '.' || c == '-' || c == '_';
    };
    if (host.empty() || host[0] == '-' || !std::ranges::all_of(host, is_host_character)) {
      throw UserError(
          "parallel.hosts contains '{}'; list bare names or IPv4 addresses, as in [a, b]. Users "
          "and "
          "ports belong in ~/.ssh/config, and the number of ranks in parallel.processes",
          host);
    }
    parts.push_back(std::format("{}:{}", host,
                                world_size / host_count + (i < world_size % host_count ? 1 : 0)));
  }
  return tandem::join(parts, ",");
}

}  // namespace

Strings make_mpirun_arguments(const ParallelOptions& options, const Strings& environment,
                              const Strings& command) {
  const Strings hosts = options.hosts.empty() ? Strings{"localhost"} : options.hosts;
  const int64_t world_size = options.processes.value_or(std::ssize(hosts));
  Strings arguments;
  const auto add = [&](const Strings& extra_arguments) {
    arguments.insert(arguments.end(), extra_arguments.begin(), extra_arguments.end());
  };
  add({"--allow-run-as-root", "-n", std::to_string(world_size), "--host",
       format_host_slots(hosts, world_size)});
  // The ranks partition the cores themselves, within the affinity that they inherit.
  add({"--map-by", "slot", "--bind-to", "none"});
  // Only `options` determine where ranks run, even inside a scheduler's allocation.
  add({"--prtemca", "ras", "^slurm,pbs", "--prtemca", "plm", "^slurm"});
  if (!options.hosts.empty()) {
    add({"--wdir", std::filesystem::current_path()});
    for (const std::string& variable : environment) {
      const std::string name = variable.substr(0, variable.find('='));
      if (is_forwarded_variable(name)) add({"-x", name});
    }
  }
  add(command);
  return arguments;
}

}  // namespace tandem::distributed
