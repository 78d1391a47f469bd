#include "tandem/swarm/peer/swarm_admin.h"

#include <fcntl.h>
#include <spdlog/spdlog.h>

#include <algorithm>

#include <regex>

#include "tandem/core/error.h"
#include "tandem/core/strings.h"
#include "tandem/data/cache/file_list.h"
#include "tandem/swarm/peer/join.h"
#include "tandem/swarm/transport/network.h"
#include "tandem/train/image_records.h"
#include "tandem/train/resume.h"
#include "tandem/train/train.h"

namespace tandem::swarm {
namespace {

namespace fs = std::filesystem;
using train::Recipe;

constexpr auto kAuthorityKeyFile = "authority.key", kHostInvitationFile = "host.invite",
               kHostSettingsFile = "host.yaml";
constexpr auto kInitialModelDirectory = "start";

// Replaces each local path with the names of the bundled files that it expands to.
void bundle_data(Recipe& recipe, Invitation& invitation) {
  int64_t bytes = 0;
  std::map<io::Path, std::string> bundled;
  const auto bundle_file = [&](const std::string& key, const data::Source& file) {
    if (file.remote || data::is_story_layout(file.format)) {
      recipe.throw_config_error(std::format("{}: an invitation cannot contain {}; {}", key,
                                            file.name(),
                                            file.remote ? "list its URL, not an index of URLs"
                                                        : "convert the stories to JSONL records"));
    }
    std::string& name = bundled[canonical(file.path)];
    if (!name.empty()) return name;
    bytes += file_size(file.path);
    if (bytes > kMaxBundledBytes) {
      recipe.throw_config_error(
          std::format("the local data is over {}, which is the limit for an invitation; publish "
                      "it, and pass its https:// or hf:// URL",
                      format_bytes(kMaxBundledBytes)));
    }
    name = std::format("data/{}/{}", bundled.size(), sanitize_bundled_name(file.path.filename()));
    invitation.files[name] = io::MappedFile(file.path).bytes();
    return name;
  };
  recipe.data.for_each_path_list([&](const std::string& key, Strings& paths) {
    for (const std::string& path : std::exchange(paths, {})) {
      if (io::is_url(path)) {
        if (std::regex_search(path, std::regex("^https?://[^/?#]*@", std::regex::icase))) {
          recipe.throw_config_error(
              std::format("{}: the URL of {} contains a login, which an invitation would reveal to "
                          "every volunteer; "
                          "use a public or a signed URL",
                          key, io::redact_url(path)));
        }
        paths.push_back(path);
        continue;
      }
      const auto list = data::FileList::resolve({path}, key, recipe.data, data::Split::kTrain);
      for (const data::Source& file : list.sources.files) paths.push_back(bundle_file(key, file));
    }
  });
}

void write_initial_model(const io::Path& admin_directory, const Recipe& recipe,
                         const train::ModelBundle& bundle) {
  models::Model& model = *bundle.model;
  model.parameters().allocate({}, /*gradients=*/false);
  if (bundle.weights) {
    checkpoint::load_weights(model, *bundle.weights);
  } else {
    model.parameters().initialize(RandomKey(recipe.train.seed) / "weights");
  }
  const auto storage = checkpoint::open_storage(admin_directory);
  const auto staging = storage->create_staging_directory(kInitialModelDirectory, "config.json", {});
  checkpoint::write_model(*staging, checkpoint::gather_checkpoint(model), *bundle.tokenizer, {},
                          "config.json");
  staging->commit("config.json");
}

// Runs a joining peer's setup through data preparation, so that errors surface here. Also sets the
// invitation's `sample_count` and `data_fingerprint`.
void validate_invitation(Invitation& invitation, const std::string& source) {
  Recipe recipe = unpack_invitation(invitation, source);
  restrict_to_public_downloads();
  const train::ModelBundle bundle = train::open_model_bundle(recipe);
  if (recipe.swarm.shared.fragments > bundle.model->parameters().count()) {
    recipe.throw_config_error("swarm.fragments exceeds the model's parameter count");
  }
  const data::PreparedData data = train::prepare_data(recipe, *bundle.model, *bundle.tokenizer);
  spdlog::info("train   {}", data.train.format_summary());
  invitation.sample_count =
      train::make_initial_state(recipe, data.train.dataset, {}, std::nullopt).end_sequence;
  invitation.data_fingerprint = data.train.dataset.get_fingerprint();
}

// Returns the YAML of the options that apply only to the administrator's machine.
std::string serialize_host_settings(const Recipe& recipe, const io::Path& admin_directory) {
  Recipe host_recipe{.train = recipe.train, .parallel = recipe.parallel, .swarm = recipe.swarm};
  host_recipe.sample = recipe.sample;
  host_recipe.output = recipe.output.empty() || io::is_url(recipe.output)
                           ? recipe.output
                           : absolute(io::Path(recipe.output)).string();
  if (host_recipe.output == absolute(admin_directory)) host_recipe.output.clear();
  return host_recipe.bind_options().to_yaml();
}

}  // namespace

void SwarmAdmin::create_swarm(const io::Path& admin_directory, Recipe recipe) {
  if (exists(admin_directory) && (!is_directory(admin_directory) || !is_empty(admin_directory))) {
    throw UserError("{} is in use; choose a new directory for the swarm", admin_directory.string());
  }
  if (recipe.swarm.listen_address.empty())
    throw UserError("there is no address to listen on; pass --listen HOST:PORT");
  resolve_addresses(recipe.swarm);
  if (train::train_image_tokenizer(recipe) != 0)
    throw UserError("stopped; the same command resumes");
  const train::ModelBundle bundle = train::open_model_bundle(recipe);
  Recipe shared = get_shared_recipe(recipe);
  // Images are distributed as image tokens, since two machines might encode them differently.
  shared.data = train::resolve_image_directories(shared.data, *bundle.model, recipe.train.device);
  const Credentials authority = create_authority();
  Invitation host_invitation{issue_certificate(authority, kHostName, 3650 * kSecondsPerDay),
                             {{recipe.swarm.advertised_address}}};
  bundle_data(shared, host_invitation);
  // All peers need the same values of the defaults that depend on the data.
  if (recipe.data.max_length || !recipe.train.requested_batch_size) {
    train::prepare_data(recipe, *bundle.model, *bundle.tokenizer);
    shared.data.length = recipe.data.length;
    shared.train.set_batch_size(recipe.train.batch_size);
  }
  host_invitation.recipe = shared.bind_options().to_yaml();

  io::make_directories(admin_directory);
  try {
    write_initial_model(admin_directory, recipe, bundle);
    for (const auto& file : fs::directory_iterator(admin_directory / kInitialModelDirectory)) {
      const std::string name = file.path().filename();
      const bool too_large =
          name == checkpoint::kImageTokenizerFile && file.file_size() > kMaxBundledBytes / 4;
      if (!checkpoint::is_weights_file(name) && !too_large)
        host_invitation.files["model/" + name] = io::read_file(file);
    }
    host_invitation.validate_size();
    validate_invitation(host_invitation, recipe.source);
  } catch (...) {
    fs::remove_all(admin_directory / kInitialModelDirectory);
    throw;
  }
  io::write_file(admin_directory / kHostSettingsFile,
                 serialize_host_settings(recipe, admin_directory));
  write_private_file(admin_directory / kHostInvitationFile, host_invitation.serialize());
  write_private_file(admin_directory / kAuthorityKeyFile, authority.key);
}

SwarmAdmin::SwarmAdmin(const io::Path& admin_directory)
    : admin_directory_(absolute(admin_directory)) {
  if (!exists(admin_directory / kAuthorityKeyFile)) {
    throw UserError("{} is not a swarm directory; create one with `tandem swarm init`",
                    admin_directory.string());
  }
  host_invitation_ = Invitation::read(admin_directory / kHostInvitationFile);
  authority_ = {host_invitation_.credentials.authority, host_invitation_.credentials.authority,
                io::read_file(admin_directory / kAuthorityKeyFile)};
}

Recipe SwarmAdmin::make_host_recipe(const Strings& overrides) const {
  const Recipe host_recipe = train::load_recipe(admin_directory_ / kHostSettingsFile, {});
  Recipe recipe = unpack_invitation(host_invitation_, admin_directory_ / kHostInvitationFile);
  recipe.model = {.from = admin_directory_ / kInitialModelDirectory,
                  .export_precision = recipe.model.export_precision};
  recipe.train = host_recipe.train;
  recipe.parallel = host_recipe.parallel;
  recipe.swarm = host_recipe.swarm;
  recipe.sample = host_recipe.sample;
  recipe.swarm.invitation = admin_directory_ / kHostInvitationFile;
  recipe.output =
      host_recipe.output.empty() ? (admin_directory_ / "run").string() : host_recipe.output;
  apply_peer_overrides(recipe, overrides);
  return recipe;
}

AddressBook SwarmAdmin::get_address_book() const {
  AddressBook address_book = host_invitation_.address_book;
  address_book.merge(load_address_book(host_invitation_.compute_swarm_id()));
  return address_book;
}

Invitation SwarmAdmin::create_invitation(const std::string& name, double validity_days) const {
  if (!is_valid_peer_name(name)) {
    throw UserError("'{}' is not a valid name; use up to 64 letters, digits and . _ @ + -", name);
  }
  Invitation invitation = host_invitation_;
  invitation.address_book = get_address_book();
  if (std::ranges::contains(invitation.address_book.revocations, name, &Revocation::name)) {
    throw UserError("{} is revoked permanently; invite under another name", name);
  }
  invitation.credentials = issue_certificate(authority_, name, validity_days * kSecondsPerDay);
  return invitation;
}

bool SwarmAdmin::revoke(const std::string& name) {
  if (!is_valid_peer_name(name) || name == kHostName)
    throw UserError("'{}' cannot be revoked", name);
  {
    io::File lock(admin_directory_ / kAuthorityKeyFile, O_RDWR);
    lock.lock(/*wait=*/true);
    host_invitation_ = Invitation::read(admin_directory_ / kHostInvitationFile);
    host_invitation_.address_book.merge({.revocations = {Revocation::create(name, authority_)}});
    write_private_file(admin_directory_ / kHostInvitationFile, host_invitation_.serialize());
  }
  Network network(
      {.credentials = host_invitation_.credentials, .address_book = get_address_book()});
  for (int poll_count = 0; poll_count < 100 && !network.are_revocations_acknowledged();
       ++poll_count) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  }
  return network.are_revocations_acknowledged();
}

Channel::Secret SwarmAdmin::derive_service_secret() const {
  return {compute_sha256("admission\n" + authority_.key)};
}

Invitation SwarmAdmin::make_admission_token(const std::string& address) const {
  return {.credentials = {.authority = authority_.authority},
          .service = Invitation::Service{address, derive_service_secret().compute_public_key()}};
}

}  // namespace tandem::swarm
