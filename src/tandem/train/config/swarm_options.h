#pragma once

#include <cstdint>

#include "tandem/core/options.h"

namespace tandem::train {

// The `swarm` section of a recipe.
struct SwarmOptions {
  enum class Codec { kNone, kFloat16, kUniform8, kBlockwise8, kSizeAdaptive, kPowerSgd };
  enum class Mode { kSync, kDiloco };
  enum class Role : uint8_t { kTrainer, kAuxiliary, kMonitor };

  // Set by the swarm's administrator, and identical on all peers.
  struct Shared {
    Codec codec = Codec::kFloat16;
    int64_t powersgd_rank = 4;
    bool overlap = false;
    Mode mode = Mode::kSync;
    int64_t inner_steps = 100, fragments = 1;
    double outer_lr = 0.7, outer_momentum = 0.9;
    double norm_bound = 10, max_drift = 1e-3;
    double timeout = 8;  // seconds
    int64_t min_trainer_count = 1;
  } shared;

  // Local to this peer.
  std::string invitation;
  Role role = Role::kTrainer;
  std::string listen_address, advertised_address;
  Strings peers;
  double bandwidth = 100;  // Mbit/s

  void register_options(Options& options);
  // The options that have no effect with the other settings, each with the reason.
  std::map<std::string, std::string> get_unused_options() const;
};

}  // namespace tandem::train
