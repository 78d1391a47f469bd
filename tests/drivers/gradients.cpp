// probe_gradients MODEL SEQUENCES.json DEVICE PRECISION OUT.safetensors [recompute]
//
// Prints a model's mean loss and its terms over some sequences, and writes its gradients under
// their Hugging Face names, for the Python tests to compare with transformers. The sequences are
// JSON objects with the fields that `run_probe` reads into a data::PackedSequence. For a PEFT
// adapter, the gradients are the adapter's.
#include <spdlog/spdlog.h>

#include <iostream>

#include "option_names.h"
#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/checkpoint/save_model.h"
#include "tandem/models/lora.h"
#include "tandem/objectives/objective.h"
#include "tandem/ops/autograd.h"

namespace tandem {
namespace {

void run_probe(const std::vector<std::string>& arguments) {
  const io::Repository repository(arguments.at(1));
  const runtime::DeviceConfig device_config =
      runtime::resolve_device(parse_option_value(runtime::kDeviceNames, arguments.at(3)),
                              parse_option_value(runtime::kPrecisionNames, arguments.at(4)));
  const auto model = models::create_model(checkpoint::read_model_config(repository));
  const auto adapter = repository.find("adapter_config.json");
  if (adapter) {
    const nlohmann::json lora = io::read_json(*adapter);
    models::apply_lora_and_freeze(*model,
                                  {.rank = lora["r"],
                                   .alpha = lora["lora_alpha"].get<double>(),
                                   .targets = lora["target_modules"]},
                                  {});
  }
  model->parameters().allocate(device_config, /*gradients=*/true);
  checkpoint::load_weights(*model, repository, /*resume_adapter=*/true);

  std::vector<data::PackedSequence> sequences;
  for (const nlohmann::json& sequence : io::read_json(arguments.at(2))) {
    const auto get_ids = [&](const char* key) {
      return sequence.value(key, std::vector<int32_t>());
    };
    sequences.push_back({0, get_ids("inputs"), get_ids("targets"), get_ids("segments"),
                         get_ids("source"), get_ids("source_segments"), get_ids("types"),
                         get_ids("labels")});
  }
  const models::Batch batch = models::make_batch(sequences, device_config.device);
  const auto counts = objectives::BatchCounts::from_sequences(sequences);
  const auto objective =
      objectives::make_objective({.objective = models::find_family(model->config()).objectives[0]});
  const models::Context context{.layout = batch.rows, .recompute = arguments.size() > 6};
  const objectives::BatchLoss loss =
      objective->compute_loss(*model, batch, context, counts.compute_scales(1));
  ops::backward({loss.scaled_loss});

  for (ops::Parameter& parameter : model->parameters())
    parameter.master().copy_(parameter.gradient());
  const checkpoint::ModelFiles files = checkpoint::gather_checkpoint(*model);
  checkpoint::write_safetensors(arguments.at(5), adapter ? files.adapter.tensors : files.tensors);
  nlohmann::json means = {{"tokens", loss.sums[0].item<double>() / batch.targets.size()}};
  for (const objectives::LossTerm& term : objective->get_loss_terms(*model)) {
    const auto sum = loss.sums[means.size()].item<double>();
    means[term.name] = sum / counts.get_denominator(term.normalizer);
  }
  std::cout << means << '\n';
}

}  // namespace
}  // namespace tandem

int main(int argc, char** argv) {
  spdlog::set_level(spdlog::level::off);  // the default logger writes to stdout
  try {
    tandem::run_probe({argv, argv + argc});
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
