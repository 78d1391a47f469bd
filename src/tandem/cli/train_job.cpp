#include "tandem/cli/train_job.h"

#include <iostream>

#include "tandem/cli/ranks.h"
#include "tandem/core/error.h"
#include "tandem/io/file.h"
#include "tandem/swarm/peer/peer.h"

namespace tandem::cli {
namespace {

// A request with its recipe's text, so that ranks and restarts need not read the file again.
struct TrainJobSpec {
  TrainRequest request;
  std::string yaml;

  static TrainJobSpec read(const TrainRequest& request) {
    if (request.recipe.empty()) throw UserError("name a recipe: tandem train RECIPE.yaml");
    return {request, io::read_file(request.recipe, kMaxYamlBytes)};
  }

  train::Recipe parse_recipe() const {
    return train::parse_recipe(yaml, request.recipe, request.overrides);
  }

  Strings to_arguments() const {
    Strings arguments = {request.recipe, std::to_string(static_cast<int>(request.start_mode)),
                         yaml};
    arguments.insert(arguments.end(), request.overrides.begin(), request.overrides.end());
    return arguments;
  }

  static TrainJobSpec from_arguments(const Strings& arguments) {
    const auto start_mode = static_cast<train::StartMode>(std::stoi(arguments[1]));
    return {{arguments[0], {arguments.begin() + 3, arguments.end()}, start_mode}, arguments[2]};
  }
};

distributed::LaunchResult make_launch_result(const train::TrainResult& result) {
  // The exit status that a shell reports for a process ended by the signal.
  return {result.stop_signal != 0 ? 128 + result.stop_signal : 0,
          result.sample ? *result.sample + '\n' : ""};
}

void print_to_stdout(const std::string& text) { std::cout << text << std::flush; }

distributed::LaunchResult train_in_process(train::Recipe recipe, train::StartMode start_mode,
                                           distributed::Transport* transport) {
  if (recipe.swarm.invitation.empty())
    return make_launch_result(train::train(std::move(recipe), start_mode, transport));
  if constexpr (TANDEM_SWARM) {
    if (start_mode == train::StartMode::kRestart)
      recipe.throw_config_error("a peer cannot restart its swarm");
    return make_launch_result(swarm::run_peer(std::move(recipe), transport, print_to_stdout));
  }
  recipe.throw_config_error("this Tandem was built without TANDEM_SWARM");
}

int launch_training(const std::function<TrainJobSpec()>& read_spec) {
  const auto make_job = [](const Strings& arguments) {
    const TrainJobSpec spec = TrainJobSpec::from_arguments(arguments);
    const train::Recipe recipe = spec.parse_recipe();
    return RankJob{
        recipe.parallel, recipe.train.threads,
        [recipe, start_mode = spec.request.start_mode](distributed::Transport* transport) {
          return train_in_process(recipe, start_mode, transport);
        }};
  };
  const auto make_restart_arguments = [](const Strings& arguments) {
    TrainJobSpec spec = TrainJobSpec::from_arguments(arguments);
    if (spec.request.start_mode == train::StartMode::kRestart)
      spec.request.start_mode = train::StartMode::kResume;
    return spec.to_arguments();
  };
  return run_on_ranks(
      {{"train"}, [&] { return read_spec().to_arguments(); }, make_job, make_restart_arguments});
}

}  // namespace

train::Recipe read_recipe(const TrainRequest& request) {
  return TrainJobSpec::read(request).parse_recipe();
}

int run_training(const TrainRequest& request) {
  return launch_training([&] { return TrainJobSpec::read(request); });
}

int run_training(train::Recipe& recipe) {
  return launch_training(
      [&] { return TrainJobSpec{{recipe.swarm.invitation}, recipe.bind_options().to_yaml()}; });
}

}  // namespace tandem::cli
