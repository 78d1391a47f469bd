#pragma once

#include <map>

#include "tandem/swarm/protocol/messages.h"

namespace tandem::swarm {

// The swarm state in a checkpoint: the latest commit and each contributor's sample counts.
// Identical on all peers at the same head.
struct ContributionStats {
  std::string swarm_id;
  Head head;
  struct Entry {
    // The samples that were included, and those that were dropped for a non-finite gradient.
    int64_t sample_count = 0, dropped_count = 0;
  };
  std::map<std::string, Entry> contributors;

  void record_commit(const Commit& commit, const Head& next);

  // To and from JSON. `parse` throws if `text` is invalid.
  std::string serialize() const;
  static ContributionStats parse(const std::string& text);
};

std::string format_digest(const Digest& digest);

// Returns a table of all peers that are connected or have contributed.
std::string format_peer_table(const ContributionStats& stats,
                              const std::vector<PeerStatus>& members);

}  // namespace tandem::swarm
