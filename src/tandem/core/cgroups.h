#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace tandem {

struct Cgroup {
  std::filesystem::path directory;
  bool is_v2;
};

// This process's cgroups for `controller`, such as "memory", with all their ancestors. A limit in
// any of them applies.
std::vector<Cgroup> list_cgroups(const std::string& controller);

}  // namespace tandem
