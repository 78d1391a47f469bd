#include "tandem/swarm/peer/peer_config.h"

#include <spdlog/spdlog.h>

#include "tandem/runtime/runtime.h"
#include "tandem/swarm/transport/node_runner.h"
#include "tandem/train/model_bundle.h"

namespace tandem::swarm {
namespace {

using train::SwarmOptions;

std::vector<Compressor::Shape> get_matrix_shapes(const ops::Parameters& parameters) {
  std::vector<Compressor::Shape> shapes;
  for (const ops::Parameter& parameter : parameters) {
    const int64_t rows = parameter.spec().shape[0];
    shapes.push_back({rows, parameter.full_numel() / rows});
  }
  return shapes;
}

int64_t get_steps_per_round(const SwarmOptions::Shared& options) {
  return options.mode == SwarmOptions::Mode::kDiloco ? options.inner_steps / options.fragments : 1;
}

Invitation remove_bundled_files(Invitation invitation) {
  invitation.files.clear();
  return invitation;
}

}  // namespace

PeerConfig::PeerConfig(const train::Recipe& recipe, const ops::Parameters& parameters)
    : invitation(remove_bundled_files(Invitation::read(recipe.swarm.invitation))),
      steps_per_round(get_steps_per_round(recipe.swarm.shared)),
      swarm_config{
          invitation.sample_count, steps_per_round * recipe.train.batch_size,
          [this](int64_t round) -> const ChunkLayout& { return compressor.get_layout(round); },
          recipe.swarm.shared},
      compressor(get_matrix_shapes(parameters), recipe.swarm.shared,
                 swarm_config.get_round_count()),
      network_config{invitation.credentials, recipe.swarm.listen_address,
                     recipe.swarm.advertised_address, invitation.address_book,
                     recipe.swarm.shared.timeout},
      node_config{.role = recipe.swarm.role, .bandwidth = recipe.swarm.bandwidth} {
  network_config.address_book.merge({recipe.swarm.peers});
}

int run_auxiliary(train::Recipe recipe) {
  const train::ModelBundle bundle = train::open_model_bundle(recipe);
  const PeerConfig config(recipe, bundle.model->parameters());
  NodeRunner node_runner(config.invitation.compute_swarm_id(), config.network_config,
                         config.swarm_config, config.node_config);
  runtime::catch_stop_signals();
  spdlog::info("relaying and averaging on {}", recipe.swarm.listen_address);
  while (runtime::get_stop_signal() == 0 && !node_runner.is_done()) node_runner.take_task();
  return runtime::get_stop_signal();
}

}  // namespace tandem::swarm
