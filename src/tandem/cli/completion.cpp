// Shell completion scripts. They contain every candidate, so completion starts no process.
#include <format>
#include <iostream>

#include "tandem/cli/commands.h"
#include "tandem/core/strings.h"
#include "tandem/train/config/recipe.h"

namespace tandem::cli {
namespace {

// The completions after a command path, such as `swarm join`.
struct CompletionContext {
  Strings commands, subcommands, flags;
  bool accepts_overrides;
};

// Appends a command's context after those of its subcommands.
void collect_completion_contexts(const CLI::App& app, const Strings& commands,
                                 std::vector<CompletionContext>& contexts) {
  CompletionContext context{.commands = commands,
                            .accepts_overrides = app.get_option_no_throw("overrides") != nullptr};
  for (const CLI::App* subcommand : app.get_subcommands({})) {
    Strings command_path = commands;
    command_path.push_back(context.subcommands.emplace_back(subcommand->get_name()));
    collect_completion_contexts(*subcommand, command_path, contexts);
  }
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) context.flags.push_back("--" + name);
  }
  contexts.push_back(context);
}

std::string make_bash_script(const std::vector<CompletionContext>& contexts,
                             const std::string& keys) {
  std::string cases;
  for (const CompletionContext& context : contexts) {
    cases += std::format("    '{}'*) words='{} {}'{} ;;\n",
                         context.commands.empty() ? "" : join(context.commands, " ") + " ",
                         join(context.subcommands, " "), join(context.flags, " "),
                         context.accepts_overrides ? "" : " keys=");
  }
  return std::format(R"(_tandem() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words keys=
  # Recipe keys complete only after a dot, so that they do not hide file names.
  [[ $word != *.* || ${{COMP_WORDS[COMP_CWORD-1]}} == = ]] || keys='{}'
  case "${{COMP_WORDS[1]}} ${{COMP_WORDS[2]}} " in
{}  esac
  [[ $word == -* ]] || words=${{words%%--*}}$keys
  COMPREPLY=($(compgen -W "$words" -- "$word"))
  [[ ${{COMPREPLY[*]}} != *= ]] || compopt -o nospace 2>/dev/null
}}
complete -o default -F _tandem tandem
)",
                     keys, cases);
}

std::string make_fish_script(const std::vector<CompletionContext>& contexts,
                             const std::string& keys) {
  std::string script;
  for (const CompletionContext& context : contexts) {
    Strings conditions;
    for (const std::string& command : context.commands) {
      conditions.push_back("__fish_seen_subcommand_from " + command);
    }
    if (!context.subcommands.empty()) {
      conditions.push_back("not __fish_seen_subcommand_from " + join(context.subcommands, " "));
    }
    const std::string prefix =
        std::format("complete -c tandem -n '{}'", join(conditions, "; and "));
    script +=
        std::format("{}{} -a '{}'\n{}", prefix, context.subcommands.empty() ? "" : " -f",
                    context.accepts_overrides ? keys : join(context.subcommands, " "), prefix);
    for (const std::string& flag : context.flags) script += " -l " + flag.substr(2);
    script += '\n';
  }
  return script;
}

}  // namespace

void add_completion_command(CLI::App& app) {
  const auto shell = std::make_shared<std::string>();
  CLI::App* command = app.add_subcommand("completion", "Print a shell completion script");
  command->add_option("shell", *shell)->required()->check(CLI::IsMember({"bash", "zsh", "fish"}));
  command->callback([&app, shell] {
    std::vector<CompletionContext> contexts;
    collect_completion_contexts(app, {}, contexts);
    const std::string keys = join(train::Recipe().bind_options().get_keys(), "= ") + "=";
    if (*shell == "zsh") std::cout << "autoload -U +X bashcompinit && bashcompinit\n";
    std::cout << (*shell == "fish" ? make_fish_script(contexts, keys)
                                   : make_bash_script(contexts, keys));
  });
}

}  // namespace tandem::cli
