#include "tandem/core/cgroups.h"

#include <fstream>

namespace tandem {

std::vector<Cgroup> list_cgroups(const std::string& controller) {
  std::vector<Cgroup> cgroups;
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const bool is_v2 = line.starts_with("0::");
    if (!is_v2 && !line.contains(':' + controller + ',') && !line.contains(':' + controller + ':'))
      continue;
    const std::string root = is_v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/" + controller;
    for (std::filesystem::path path = line.substr(line.find('/'));; path = path.parent_path()) {
      cgroups.push_back({root + path.string(), is_v2});
      if (!path.has_relative_path()) break;
    }
  }
  return cgroups;
}

}  // namespace tandem
