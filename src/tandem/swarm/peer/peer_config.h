// A peer's configuration, resolved from its invitation and recipe.
#pragma once

#include "tandem/ops/parameter.h"
#include "tandem/swarm/peer/invitation.h"
#include "tandem/swarm/protocol/compressor.h"
#include "tandem/swarm/protocol/node.h"
#include "tandem/swarm/transport/network.h"
#include "tandem/train/config/recipe.h"

namespace tandem::swarm {

struct PeerConfig {
  // `parameters` must be declared, but need not be allocated.
  PeerConfig(const train::Recipe& recipe, const ops::Parameters& parameters);
  PeerConfig(const PeerConfig&) = delete;

  const Invitation invitation;
  const int64_t steps_per_round;
  SwarmConfig swarm_config;
  Compressor compressor;
  NetworkConfig network_config;
  Node::Config node_config;  // without `head` and `weight_sample`
};

// Relays and reduces until a stop signal is received or the run ends. Returns that signal, or 0.
int run_auxiliary(train::Recipe recipe);

}  // namespace tandem::swarm
