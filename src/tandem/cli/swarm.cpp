#include <spdlog/spdlog.h>
#include <sys/stat.h>
#include <unistd.h>

#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/cli/train_job.h"
#include "tandem/core/error.h"
#include "tandem/swarm/peer/admission_service.h"
#include "tandem/swarm/peer/join.h"
#include "tandem/swarm/peer/swarm_admin.h"

namespace tandem::cli {
namespace {

struct SwarmArguments {
  std::string directory, recipe, listen, announce, name, invitation, output, token_file,
      allowlist_path;
  Strings overrides;
  double validity_days = 30;
};

void launch_peer(train::Recipe recipe) {
  if (const int status = run_training(recipe)) throw CLI::RuntimeError(status);
}

void run_swarm_init(const SwarmArguments& arguments) {
  train::Recipe recipe = train::load_recipe(arguments.recipe, arguments.overrides);
  if (!arguments.listen.empty()) recipe.swarm.listen_address = arguments.listen;
  if (!arguments.announce.empty()) recipe.swarm.advertised_address = arguments.announce;
  swarm::SwarmAdmin::create_swarm(arguments.directory, std::move(recipe));
  spdlog::info(
      "the swarm is ready; `tandem swarm host {0}` starts it, and `tandem swarm invite {0} NAME` "
      "creates an invitation",
      arguments.directory);
}

void run_swarm_invite(const SwarmArguments& arguments) {
  const std::string text = swarm::SwarmAdmin(arguments.directory)
                               .create_invitation(arguments.name, arguments.validity_days)
                               .serialize();
  if (arguments.output.empty() && ::isatty(STDOUT_FILENO) == 0) {
    // The shell created a redirected file with the umask's mode, and it gets a private key.
    struct stat status = {};
    if (::fstat(STDOUT_FILENO, &status) == 0 && S_ISREG(status.st_mode) &&
        ::fchmod(STDOUT_FILENO, S_IRUSR | S_IWUSR) != 0) {
      throw UserError("cannot set the mode of the file on stdout to 0600; pass --output FILE");
    }
    std::cout << text;
    return;
  }
  const io::Path file = arguments.output.empty() ? io::Path(arguments.directory) / "invitations" /
                                                       (arguments.name + ".invite")
                                                 : io::Path(arguments.output);
  if (arguments.output.empty()) io::make_directories(file.parent_path());
  swarm::write_private_file(file, text);
  spdlog::info("send {} to {}, and to nobody else", file.string(), arguments.name);
}

void run_swarm_revoke(const SwarmArguments& arguments) {
  const bool is_acknowledged = swarm::SwarmAdmin(arguments.directory).revoke(arguments.name);
  spdlog::info("{} is revoked{}", arguments.name,
               is_acknowledged ? ""
                               : ", but no peer has acknowledged it; peers will learn of it from "
                                 "your peer, or if you repeat this command");
}

void run_swarm_join(const SwarmArguments& arguments, bool is_monitor) {
  io::Path file = arguments.invitation;
  swarm::Invitation invitation = swarm::Invitation::read(file);
  if (invitation.service.has_value() == arguments.token_file.empty()) {
    throw UserError(
        "{} {}", file.string(),
        invitation.service
            ? "admits Hugging Face accounts. The swarm's administrator will see your token, so "
              "create one with no permissions, and pass a file that contains it as --token-file"
            : "needs no token; remove --token-file");
  }
  if (invitation.service) {
    file = swarm::request_invitation(invitation, arguments.token_file);
    invitation = swarm::Invitation::read(file);
  }
  train::Recipe recipe =
      swarm::unpack_invitation(std::exchange(invitation, {}), arguments.invitation);
  recipe.swarm.invitation = absolute(file);
  if (is_monitor) {
    recipe.swarm.role = swarm::Role::kMonitor;
    recipe.output += "-monitor";
  }
  swarm::apply_peer_overrides(recipe, arguments.overrides);
  launch_peer(std::move(recipe));
}

}  // namespace

void add_swarm_command(CLI::App& app) {
  const auto arguments = std::make_shared<SwarmArguments>();
  CLI::App* swarm =
      app.add_subcommand("swarm", "Train on volunteer peers that can join and leave at any time");
  swarm->require_subcommand(1);
  const auto add_subcommand = [&](const char* name, const char* help,
                                  const std::function<void(const SwarmArguments&)>& run) {
    return swarm->add_subcommand(name, help)->callback([arguments, run] { run(*arguments); });
  };
  const auto add_directory_option = [&](CLI::App* command) {
    command->add_option("directory", arguments->directory, "The swarm's admin directory")
        ->required();
    return command;
  };
  const auto add_overrides_option = [&](CLI::App* command) {
    command->add_option("overrides", arguments->overrides, "key.path=value ...");
    return command;
  };
  const auto add_address_options = [&](CLI::App* command) {
    command->add_option("--listen", arguments->listen, "HOST:PORT to listen on");
    command->add_option("--announce", arguments->announce,
                        "HOST:PORT that other peers connect to, if it differs from --listen");
    return command;
  };
  const auto add_name_option = [&](CLI::App* command) {
    command->add_option("name", arguments->name, "The peer's name")->required();
    return command;
  };
  const auto add_days_option = [&](CLI::App* command) {
    command->add_option("--days", arguments->validity_days, "Days until an invitation expires")
        ->check(CLI::Range(0.0, 3650.0))
        ->capture_default_str();
    return command;
  };

  add_address_options(add_overrides_option(add_directory_option(
                          add_subcommand("init", "Create a swarm", run_swarm_init))))
      ->add_option("--recipe", arguments->recipe, "A YAML file")
      ->required();
  add_overrides_option(add_directory_option(
      add_subcommand("host", "Run the administrator's own peer", [](const SwarmArguments& parsed) {
        launch_peer(swarm::SwarmAdmin(parsed.directory).make_host_recipe(parsed.overrides));
      })));
  add_days_option(add_name_option(add_directory_option(
                      add_subcommand("invite", "Create an invitation", run_swarm_invite))))
      ->add_option(
          "--output", arguments->output,
          "Output file; by default stdout, or on a terminal DIRECTORY/invitations/NAME.invite");
  add_name_option(add_directory_option(
      add_subcommand("revoke", "Revoke a peer's name permanently", run_swarm_revoke)));

  const auto run_admit = [](const SwarmArguments& parsed) {
    swarm::serve_admissions({parsed.directory, parsed.allowlist_path, parsed.listen,
                             parsed.announce, parsed.validity_days});
  };
  CLI::App* service =
      add_subcommand("admit", "Serve invitations to allowlisted Hugging Face accounts", run_admit);
  add_days_option(add_address_options(add_directory_option(service)))
      ->add_option("--allow", arguments->allowlist_path, "Allowlist file with one account per line")
      ->required();
  service->get_option("--listen")->required();

  for (const bool is_monitor : {false, true}) {
    CLI::App* command = add_subcommand(
        is_monitor ? "monitor" : "join",
        is_monitor ? "Monitor a swarm and save checkpoints" : "Train with a swarm",
        [is_monitor](const SwarmArguments& parsed) { run_swarm_join(parsed, is_monitor); });
    command
        ->add_option("invitation", arguments->invitation,
                     "The invitation file from the administrator")
        ->required();
    add_overrides_option(command)->add_option(
        "--token-file", arguments->token_file,
        "A file that contains a Hugging Face token, for an admission service");
  }
}

}  // namespace tandem::cli
