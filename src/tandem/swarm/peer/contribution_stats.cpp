#include "tandem/swarm/peer/contribution_stats.h"

#include <algorithm>
#include <format>

#include <nlohmann/json.hpp>

#include "tandem/core/strings.h"
#include "tandem/io/file.h"

namespace tandem::swarm {

void ContributionStats::record_commit(const Commit& commit, const Head& next) {
  head = next;
  for (const Commit::Contributor& contributor : commit.contributors) {
    (contributor.key != 0 ? contributors[contributor.name].sample_count
                          : contributors[contributor.name].dropped_count) +=
        contributor.sample_count;
  }
}

std::string format_digest(const Digest& digest) {
  std::string text;
  for (const uint8_t byte : digest) text += std::format("{:02x}", byte);
  return text;
}

std::string ContributionStats::serialize() const {
  nlohmann::json json = {{"id", swarm_id},
                         {"round", head.round},
                         {"work", head.sample_count},
                         {"digest", format_digest(head.digest)},
                         {"names", nlohmann::json::object()}};
  for (const auto& [name, entry] : contributors) {
    json["names"][name] = {{"rows", entry.sample_count}, {"dropped", entry.dropped_count}};
  }
  return json.dump();
}

ContributionStats ContributionStats::parse(const std::string& text) {
  const nlohmann::json json = io::parse_json(text, "the swarm's state");
  ContributionStats stats{json.at("id"), {json.at("round"), json.at("work")}};
  const std::string digest = json.at("digest");
  for (size_t i = 0; i < stats.head.digest.size(); ++i) {
    stats.head.digest[i] = std::stoi(digest.substr(2 * i, 2), nullptr, 16);
  }
  for (const auto& [name, entry] : json.at("names").items()) {
    if (is_valid_peer_name(name))
      stats.contributors[name] = {entry.at("rows"), entry.at("dropped")};
  }
  return stats;
}

std::string format_peer_table(const ContributionStats& stats,
                              const std::vector<PeerStatus>& members) {
  struct TableRow {
    ContributionStats::Entry entry;
    std::vector<std::string> roles;
    double samples_per_second = 0;
  };
  std::map<std::string, TableRow> lines;
  int64_t sample_count = 0;
  for (const auto& [name, entry] : stats.contributors)
    sample_count += (lines[name].entry = entry).sample_count;
  for (const PeerStatus& status : members) {
    std::string role = status.priority.is_outbound_only ? "client" : "trainer";
    if (status.leader == status.priority) role = "leader";
    if (!status.head) role = "joining";
    if (status.role == Role::kMonitor) role = "monitor";
    if (status.role == Role::kAuxiliary) role = "auxiliary";
    lines[status.name].roles.push_back(role);
    lines[status.name].samples_per_second += status.samples_per_second;
  }
  std::string table = std::format("  {:20} {:>10} {:>14} {:>7} {:>9}  {}\n", "name", "samples/s",
                                  "samples", "percent", "dropped", "role");
  for (const auto& [name, line] : lines) {
    table += std::format("  {:20} {:10.1f} {:>14} {:6.1f}% {:>9}  {}\n", name,
                         line.samples_per_second, format_integer(line.entry.sample_count),
                         100.0 * line.entry.sample_count / std::max<int64_t>(1, sample_count),
                         format_integer(line.entry.dropped_count),
                         line.roles.empty() ? "offline" : join(line.roles));
  }
  return table;
}

}  // namespace tandem::swarm
