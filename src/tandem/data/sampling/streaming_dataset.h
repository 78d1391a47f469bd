#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <vector>

#include "tandem/data/sampling/sequence_dataset.h"

namespace tandem::data {

struct Shard {
  // Available without fetching the shard.
  std::string identity;
  // Fetches and tokenizes the shard unless it is cached. May throw once a stop is requested.
  std::function<std::shared_ptr<const SequenceDataset>(int64_t length, const std::stop_token&)>
      open;
};

// Each epoch permutes the shards, and returns all sequences of one shard before those of the next,
// which is prefetched in the background. `location` identifies the dataset in messages.
std::shared_ptr<const SequenceDataset> make_streaming_dataset(std::vector<Shard> shards,
                                                              std::string location, int64_t length);

}  // namespace tandem::data
