#include "tandem/train/config/swarm_options.h"

namespace tandem::train {
namespace {

using Codec = SwarmOptions::Codec;
using Mode = SwarmOptions::Mode;
using Role = SwarmOptions::Role;

void register_averaging_options(SwarmOptions::Shared& shared, Options& options) {
  options.add_choice("swarm.codec", shared.codec,
                     {{"none", Codec::kNone},
                      {"float16", Codec::kFloat16},
                      {"uniform8", Codec::kUniform8},
                      {"blockwise8", Codec::kBlockwise8},
                      {"size_adaptive", Codec::kSizeAdaptive},
                      {"powersgd", Codec::kPowerSgd}},
                     "Compression of the tensors that peers average.");
  options.add("swarm.rank", shared.powersgd_rank, "The rank of PowerSGD's factors.")
      .at_least(1)
      .at_most(512);
  options.add(
      "swarm.overlap", shared.overlap,
      "Compute the next round while this one is averaged, on weights that are one round stale.");
  options.add_choice("swarm.mode", shared.mode, {{"sync", Mode::kSync}, {"diloco", Mode::kDiloco}},
                     "`sync` averages gradients at every optimizer step; `diloco` averages weight "
                     "deltas every `inner_steps`.");
  options
      .add("swarm.inner_steps", shared.inner_steps,
           "DiLoCo's local optimizer steps between two synchronizations of a weight.")
      .at_least(1)
      .at_most(1e5);
  options
      .add("swarm.fragments", shared.fragments,
           "Number of model fragments that DiLoCo averages in rotation. It must divide "
           "`inner_steps`.")
      .at_least(1)
      .at_most(1024);
  options.add("swarm.outer_lr", shared.outer_lr, "The learning rate of DiLoCo's outer step.")
      .above(0);
  options
      .add("swarm.outer_momentum", shared.outer_momentum,
           "The Nesterov momentum of DiLoCo's outer step.")
      .at_least(0)
      .below(1);
}

void register_fault_tolerance_options(SwarmOptions::Shared& shared, Options& options) {
  options
      .add("swarm.norm_bound", shared.norm_bound,
           "A peer's gradient is clipped to this multiple of the norm estimated from the other "
           "peers.")
      .at_least(1);
  options
      .add("swarm.drift", shared.max_drift,
           "A peer whose weights differ from the leader's by this fraction downloads them again.")
      .above(0);
  options
      .add("swarm.timeout", shared.timeout,
           "Seconds after which an unresponsive peer is treated as disconnected.")
      .at_least(2)
      .at_most(3600)
      .allow_change_on_resume();
  options
      .add("swarm.wait_for", shared.min_trainer_count,
           "The first round waits for this many trainers.")
      .at_least(1)
      .allow_change_on_resume();
}

}  // namespace

void SwarmOptions::register_options(Options& options) {
  register_averaging_options(shared, options);
  register_fault_tolerance_options(shared, options);
  options
      .add("swarm.invitation", invitation,
           "Set by `tandem swarm`. Without it, `tandem train` ignores this section.")
      .allow_change_on_resume();
  options
      .add_choice("swarm.role", role,
                  {{"trainer", Role::kTrainer},
                   {"auxiliary", Role::kAuxiliary},
                   {"monitor", Role::kMonitor}},
                  "An auxiliary peer only relays and averages. A monitor only follows the run.")
      .allow_change_on_resume();
  options
      .add("swarm.listen", listen_address,
           "HOST:PORT to listen on. Without it, a peer makes only outbound connections.")
      .allow_change_on_resume();
  options
      .add("swarm.announce", advertised_address,
           "HOST:PORT that other peers connect to, if it differs from `listen`.")
      .allow_change_on_resume();
  options.add("swarm.peers", peers, "Addresses to join through, besides the invitation's.")
      .allow_change_on_resume();
  options
      .add("swarm.bandwidth", bandwidth,
           "Mbit/s, the lower of upload and download. It determines the fraction of the averaging "
           "that this peer does.")
      .above(0)
      .at_most(1e7)
      .allow_change_on_resume();
}

std::map<std::string, std::string> SwarmOptions::get_unused_options() const {
  std::map<std::string, std::string> unused_options;
  if (shared.codec != Codec::kPowerSgd)
    unused_options["swarm.rank"] = "it is for swarm.codec: powersgd";
  if (shared.mode == Mode::kDiloco) return unused_options;
  for (const std::string key : {"inner_steps", "fragments", "outer_lr", "outer_momentum"}) {
    unused_options["swarm." + key] = "it is for swarm.mode: diloco";
  }
  return unused_options;
}

}  // namespace tandem::train
