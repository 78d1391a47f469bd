#include "tandem/cli/model_arguments.h"

#include <spdlog/spdlog.h>

#include "tandem/checkpoint/checkpoints.h"

namespace tandem::cli {

void ModelArguments::register_options(CLI::App& command) {
  command.add_option("model", model, "A hub id, or the directory of a model, checkpoint or run")
      ->required();
  command.add_option("--tokenizer", tokenizer, "Tokenizer for a model that does not include one");
}

void ModelArguments::register_device_options(CLI::App& command) {
  add_choice_option(command, "--device", device, runtime::kDeviceNames, "Device to run on");
  add_choice_option(command, "--precision", precision, runtime::kPrecisionNames,
                    "Compute dtype of matrix multiplications");
}

LoadedModel ModelArguments::load_model(
    const distributed::ProcessGroup& tensor_parallel_group) const {
  const io::Repository repository = checkpoint::open_repository(model, checkpoint);
  if (repository.name() != model) spdlog::info("using {}", repository.name());
  LoadedModel loaded{checkpoint::load_model(repository, runtime::resolve_device(device, precision),
                                            tensor_parallel_group),
                     tokenizer.empty() ? tokenizer::load_tokenizer(
                                             checkpoint::get_tokenizer_repository(repository))
                                       : tokenizer::load_tokenizer(tokenizer)};
  checkpoint::validate_tokenizer_size(*loaded.tokenizer, tokenizer.empty() ? model : tokenizer,
                                      *loaded.model);
  return loaded;
}

LoadedModel ModelArguments::load_for_inference(
    const distributed::ProcessGroup& tensor_parallel_group) const {
  LoadedModel loaded = load_model(tensor_parallel_group);
  models::validate_precision(*loaded.model, runtime::resolve_device(device, precision));
  return loaded;
}

}  // namespace tandem::cli
