#include <algorithm>
#include <format>
#include <iostream>

#include <nlohmann/json.hpp>

#include "tandem/cli/commands.h"
#include "tandem/data/sampling/sequence_iterator.h"
#include "tandem/objectives/objective.h"
#include "tandem/train/model_bundle.h"

namespace tandem::cli {
namespace {

struct PrepareArguments {
  std::string recipe;
  Strings overrides;
  int64_t show_count = 0;
  bool all = false, json = false;
};

void print_sequence(const data::PackedSequence& sequence, const objectives::Objective& objective,
                    const objectives::SegmentFormatter& formatter) {
  const auto ignored_count = std::ranges::count(sequence.targets, data::kIgnoreIndex);
  std::cout << std::format(
      "\nsequence {}: {}{} inputs, {} targets\n", sequence.global_index,
      sequence.source.empty() ? "" : std::format("{} source tokens, ", sequence.source.size()),
      sequence.inputs.size(), std::ssize(sequence.targets) - ignored_count);
  for (const objectives::Segment& segment : objectives::split_segments(sequence))
    std::cout << "  " << objective.format_segment(formatter, segment) << '\n';
}

nlohmann::ordered_json to_json(const data::PackedSequence& sequence) {
  return {{"inputs", sequence.inputs},
          {"targets", sequence.targets},
          {"segments", sequence.segment_lengths},
          {"source", sequence.source},
          {"source_segments", sequence.source_segment_lengths},
          {"types", sequence.token_types},
          {"labels", sequence.labels}};
}

void run_prepare(const PrepareArguments& arguments) {
  train::Recipe recipe = train::load_recipe(arguments.recipe, arguments.overrides);
  const train::ModelBundle bundle = train::open_model_bundle(recipe);
  const data::PreparedData data = train::prepare_data(recipe, *bundle.model, *bundle.tokenizer);

  const std::string summary = data.train.format_summary(arguments.all);
  std::ostream& counts = arguments.json ? std::cerr : std::cout;
  counts << "train: " << summary << '\n';
  for (const auto& [name, set] : data.validation) {
    counts << "validation " << name << ": " << set.format_summary() << '\n';
  }
  const data::Dataset& set = data.train.dataset;
  data::SequenceIterator sequences = train::make_training_iterator(recipe, set);
  const auto objective = objectives::make_objective(recipe.data);
  const objectives::SegmentFormatter formatter(*bundle.tokenizer);
  const int64_t count = set.has_known_size()
                            ? std::min(arguments.show_count, set.get_sequence_count())
                            : arguments.show_count;
  for (int64_t global_index = 0; global_index < count; ++global_index) {
    if (arguments.json) {
      std::cout << to_json(sequences.get_sequence(global_index)) << '\n';
    } else {
      print_sequence(sequences.get_sequence(global_index), *objective, formatter);
    }
  }
}

}  // namespace

void add_prepare_command(CLI::App& app) {
  const auto arguments = std::make_shared<PrepareArguments>();
  CLI::App& command =
      *app.add_subcommand("prepare", "Tokenize a recipe's data and print its statistics");
  command.add_option("recipe", arguments->recipe, "A YAML file")->required();
  command.add_option("overrides", arguments->overrides, "key.path=value ...");
  CLI::Option* show_option = command
                                 .add_option("--show", arguments->show_count,
                                             "Print the first N training sequences: one line per "
                                             "segment, loss targets in ⟦⟧, special tokens in ⟪⟫")
                                 ->type_name("N")
                                 ->check(CLI::Range(0, 1 << 30));
  command
      .add_flag("--json", arguments->json,
                "Print those sequences as token ids, one JSON object each")
      ->needs(show_option);
  command.add_flag("--all", arguments->all, "Also fetch and tokenize every remote file now");
  command.callback([arguments] { run_prepare(*arguments); });
}

}  // namespace tandem::cli
