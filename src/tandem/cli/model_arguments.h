// The arguments common to the commands that load a model.
#pragma once

#include <memory>
#include <string>

#include "tandem/cli/commands.h"
#include "tandem/io/run_files.h"
#include "tandem/models/model.h"
#include "tandem/tokenizer/tokenizer.h"

namespace tandem::cli {

struct LoadedModel {
  std::unique_ptr<models::Model> model;
  std::unique_ptr<tokenizer::Tokenizer> tokenizer;
};

struct ModelArguments {
  std::string model, tokenizer;
  runtime::DeviceKind device = runtime::DeviceKind::kAuto;
  runtime::Precision precision = runtime::Precision::kAuto;
  io::CheckpointChoice checkpoint = io::CheckpointChoice::kAuto;  // if `model` is a run

  void register_options(CLI::App& command);
  void register_device_options(CLI::App& command);
  // Each rank of `tensor_parallel_group` loads its shard of the model.
  LoadedModel load_model(const distributed::ProcessGroup& tensor_parallel_group = {}) const;
  // Like `load_model`, but also rejects a precision that the model can be stored in but cannot
  // compute in.
  LoadedModel load_for_inference(const distributed::ProcessGroup& tensor_parallel_group = {}) const;
};

// An option that may be repeated. Bound to a vector, CLI11 would read "[a, b]" as a list.
inline CLI::Option* add_repeated_option(CLI::App& command, const std::string& name,
                                        std::vector<std::string>& values, const std::string& help) {
  const auto append = [&values](const std::string& input) { values.push_back(input); };
  return command.add_option_function<std::string>(name, append, help + "; may be repeated")
      ->trigger_on_parse();
}

// An option whose value is one of `choices`.
template <typename T>
void add_choice_option(CLI::App& command, const std::string& name, T& value,
                       const std::vector<std::pair<std::string, T>>& choices,
                       const std::string& help) {
  std::vector<std::string> names;
  names.reserve(choices.size());
  for (const auto& choice : choices) names.push_back(choice.first);
  const auto set = [&value, choices](const std::string& input) {
    for (const auto& choice : choices) value = choice.first == input ? choice.second : value;
  };
  command.add_option_function<std::string>(name, set, help)->check(CLI::IsMember(names));
}

}  // namespace tandem::cli
