#include "tandem/swarm/peer/join.h"

#include <unistd.h>

#include <algorithm>

#include "tandem/core/error.h"
#include "tandem/io/hash.h"
#include "tandem/io/remote.h"
#include "tandem/swarm/transport/admission.h"
#include "tandem/swarm/transport/session.h"

namespace tandem::swarm {
namespace {

using train::Recipe;
using train::SwarmOptions;

void validate_swarm_support(const Recipe& recipe) {
  const SwarmOptions::Shared& swarm = recipe.swarm.shared;
  const auto reject_if = [&](bool condition, std::string_view feature) {
    if (condition) recipe.throw_config_error(std::format("a swarm cannot have {}", feature));
  };
  reject_if(
      recipe.schedule.name == optim::ScheduleOptions::Name::kPlateau || recipe.eval.patience > 0,
      "schedule.name: plateau or eval.patience, since each peer validates independently");
  reject_if(recipe.lora.rank > 0 || !recipe.model.freeze.empty(),
            "LoRA or frozen weights, since peers transfer only trainable parameters");
  reject_if(recipe.first_stage.fraction > 0, "a first_stage; remove it");
  reject_if(!recipe.start.from.empty(), "start.from; load that run's weights with model.from");
  reject_if(swarm.codec == SwarmOptions::Codec::kPowerSgd &&
                (swarm.overlap || swarm.mode == SwarmOptions::Mode::kDiloco),
            "swarm.codec: powersgd with overlap or DiLoCo; choose another codec");
  if (swarm.inner_steps % swarm.fragments != 0) {
    recipe.throw_config_error(
        std::format("swarm.fragments, {}, does not divide swarm.inner_steps, {}", swarm.fragments,
                    swarm.inner_steps));
  }
}

// Returns the values that must be identical on every peer. The data is compared later, by its
// fingerprint.
std::map<std::string, std::string> get_swarm_wide_values(Recipe recipe) {
  auto values = recipe.bind_options().get_immutable_values();
  values.erase("train.precision");
  values["the run's length"] =
      std::format("{} {} {}", recipe.train.steps.value_or(0), recipe.train.tokens.value_or(0),
                  recipe.train.epochs.value_or(0));
  values["the model"] = recipe.model.config + recipe.model.image_tokenizer +
                        (recipe.model.set.empty() ? "" : " changed");
  values["tokenizer"] = recipe.tokenizer;
  values["swarm.invitation"] = recipe.swarm.invitation;
  return values;
}

}  // namespace

Recipe get_shared_recipe(const Recipe& recipe) {
  validate_swarm_support(recipe);
  if (!recipe.eval.tasks.empty() || !recipe.log.wandb.project.empty()) {
    recipe.throw_config_error(
        "eval.tasks and log.wandb are per-peer options; pass them to `tandem swarm host` or "
        "`join`");
  }
  const train::TrainOptions& train = recipe.train;
  return {.model = {.export_precision = recipe.model.export_precision},
          .data = recipe.data,
          .train = {.steps = train.steps,
                    .tokens = train.tokens,
                    .epochs = train.epochs,
                    .requested_batch_size = train.batch_size,
                    .batch_size = train.batch_size,
                    .precision = train.precision,
                    .seed = train.seed,
                    .max_consecutive_skips = train.max_consecutive_skips},
          .optimizer = recipe.optimizer,
          .schedule = recipe.schedule,
          .swarm = {.shared = recipe.swarm.shared},
          .eval = recipe.eval,
          .checkpoint = recipe.checkpoint,
          .log = recipe.log,
          .source = recipe.source};
}

Recipe unpack_invitation(const Invitation& invitation, const std::string& source) {
  Recipe recipe = get_shared_recipe(train::parse_recipe(invitation.recipe, source, {}));
  // Tandem 0.2 wrote no version into its invitations.
  recipe.data.version = recipe.data.version.value_or(data::kLegacyDataVersion);
  io::Hash hash;
  for (const auto& [path, bytes] : invitation.files) hash.add(path + '\n').add(bytes);
  const io::Path directory = absolute(io::get_cache_directory("swarms") / hash.to_hex());
  recipe.data.for_each_path_list([&](const std::string& key, Strings& paths) {
    for (std::string& path : paths) {
      if (path.starts_with("https://") || path.starts_with("hf://")) continue;
      if (!invitation.files.contains(path)) {
        recipe.throw_config_error(
            key + " may name only the invitation's own files, and https:// or hf:// data");
      }
      path = directory / path;
    }
  });
  for (const auto& [path, bytes] : invitation.files) {
    const io::Path file = directory / path;
    if (exists(file) && io::MappedFile(file).bytes() == bytes) continue;
    io::make_directories(file.parent_path());
    // Each call compares the content, so thousands of files need no sync.
    const io::Path partial = std::format("{}.{}.partial", file.string(), ::getpid());
    io::File::create(partial).write(bytes);
    std::filesystem::rename(partial, file);
  }
  if (!exists(directory / "model" / "config.json"))
    recipe.throw_config_error("it contains no model");
  recipe.model.config = recipe.tokenizer = directory / "model";
  recipe.output = "runs/swarm-" + invitation.compute_swarm_id().substr(0, 8);
  return recipe;
}

void apply_peer_overrides(Recipe& recipe, const Strings& overrides) {
  const auto original_values = get_swarm_wide_values(recipe);
  recipe = train::parse_recipe(recipe.bind_options().to_yaml(), "", overrides);
  for (const auto& [key, value] : get_swarm_wide_values(recipe)) {
    if (original_values.at(key) == value) continue;
    recipe.throw_config_error(
        key + " is the same for the whole swarm, and was set by `tandem swarm init`");
  }
  validate_swarm_support(recipe);
  if (recipe.parallel.tensor > 1) {
    recipe.throw_config_error(
        "each rank of a peer has the unsharded model; remove parallel.tensor");
  }
  if (recipe.swarm.role != SwarmOptions::Role::kTrainer && recipe.parallel.processes > 1) {
    recipe.throw_config_error("only a trainer can have multiple ranks; remove parallel.processes");
  }
  recipe.parallel.shard_optimizer = false;
  for (const std::string& address : recipe.swarm.peers) {
    if (!is_address(address))
      recipe.throw_config_error("swarm.peers: " + address + " is not a valid HOST:PORT");
  }
  resolve_addresses(recipe.swarm);
}

void resolve_addresses(SwarmOptions& options) {
  if (options.listen_address.empty()) {
    if (options.advertised_address.empty() && options.role != SwarmOptions::Role::kAuxiliary)
      return;
    throw UserError("this peer must listen; set swarm.listen=HOST:PORT");
  }
  if (options.advertised_address.empty()) options.advertised_address = options.listen_address;
  for (const std::string& address : {options.listen_address, options.advertised_address}) {
    if (!is_address(address)) throw UserError("'{}' is not a valid HOST:PORT", address);
  }
  if (options.advertised_address.starts_with("0.0.0.0:") ||
      options.advertised_address.starts_with("[::]:")) {
    throw UserError(
        "other peers cannot connect to {}; set swarm.announce to this machine's HOST:PORT",
        options.advertised_address);
  }
}

void restrict_to_public_downloads() { ::setenv(io::kPublicOnlyVariable, "1", /*overwrite=*/1); }

io::Path request_invitation(const Invitation& admission_token, const io::Path& token_file) {
  std::string token = io::read_file(token_file, 2048);
  std::erase_if(token, [](unsigned char c) { return c <= ' ' || c > '~'; });
  const std::string& address = admission_token.service->address;
  std::string response = send_admission_request(address, admission_token.credentials.authority,
                                                admission_token.service->key, token);
  if (!response.starts_with('{')) {
    std::erase_if(response, [](unsigned char c) { return c < ' ' || c > '~'; });
    throw UserError("{} does not admit you: {}", address, response.substr(0, 200));
  }
  const Invitation invitation = Invitation::parse(response, "the response of " + address);
  if (invitation.service || invitation.compute_swarm_id() != admission_token.compute_swarm_id()) {
    throw UserError("the response of {} is not an invitation to this swarm", address);
  }
  const io::Path file =
      io::get_cache_directory("swarms") / (io::Hash().add(response).to_hex() + ".invite");
  write_private_file(file, response);
  return file;
}

}  // namespace tandem::swarm
