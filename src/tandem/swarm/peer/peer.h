// Training as a member of a swarm.
#pragma once

#include "tandem/train/train.h"

namespace tandem::swarm {

// Runs a peer for a recipe with `swarm.invitation`. A monitor calls `on_report` with a status
// report every few seconds.
train::TrainResult run_peer(train::Recipe recipe, distributed::Transport* transport,
                            const std::function<void(const std::string&)>& on_report);

}  // namespace tandem::swarm
