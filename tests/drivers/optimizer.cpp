// probe_optimizer IN.safetensors OUT.safetensors DEVICE PRECISION THREADS optimizer.KEY=VALUE...
//
// Applies the gradients `NAME.gradients`, [steps, ...], to the weights `NAME`, for the Python tests
// to compare with other optimizers. The name prefix `table` marks an embedding, and `joined` three
// fused matrices.
#include "tandem/optim/optimizer.h"

#include <spdlog/spdlog.h>

#include <iostream>

#include "option_names.h"
#include "tandem/checkpoint/formats/tensor_file.h"
#include "tandem/optim/schedule.h"

namespace tandem {
namespace {

void run_probe(const std::vector<std::string>& arguments) {
  runtime::set_thread_count(std::stoi(arguments.at(5)));
  optim::OptimizerOptions settings;
  Options options;
  settings.register_options(options);
  for (size_t i = 6; i < arguments.size(); ++i) options.assign(arguments[i]);
  settings.resolve_defaults(/*pretrained=*/false, /*hidden_size=*/1);

  const checkpoint::TensorMap inputs = checkpoint::read_safetensors(arguments.at(1));
  ops::Parameters parameters;
  int64_t step_count = 0;
  for (const auto& [name, tensor] : inputs) {
    if (name.ends_with(".gradients")) {
      step_count = tensor.size(0);
      continue;
    }
    const bool is_embedding = name.starts_with("table");
    parameters.declare(name, {.shape = tensor.sizes().vec(),
                              .decay = tensor.dim() > 1,
                              .row_multiple = is_embedding ? 128 : 1,
                              .is_embedding = is_embedding,
                              .fused_count = name.starts_with("joined") ? 3 : 1});
  }
  parameters.allocate(
      runtime::resolve_device(parse_option_value(runtime::kDeviceNames, arguments.at(3)),
                              parse_option_value(runtime::kPrecisionNames, arguments.at(4))),
      /*gradients=*/true);
  for (const ops::Parameter& parameter : parameters)
    parameter.master().copy_(inputs.at(parameter.name()));

  const auto optimizer = optim::create_optimizer(settings, parameters);
  constexpr double kLossScale = 4;
  for (int64_t step = 1; step <= step_count; ++step) {
    // Accumulated, as ops do, so that a gradient that was not zeroed is detected.
    for (const ops::Parameter& parameter : parameters) {
      const at::Tensor gradient = inputs.at(parameter.name() + ".gradients")[step - 1];
      parameter.gradient().add_(gradient.to(parameter.gradient().device()), kLossScale);
    }
    const double lr = settings.relative_step ? optim::compute_relative_step_lr(*settings.lr, step,
                                                                               settings.warmup_init)
                                             : *settings.lr;
    optimizer->step(step, lr, 1 / kLossScale);
  }

  checkpoint::TensorMap outputs = optimizer->get_state();
  for (const ops::Parameter& parameter : parameters) {
    outputs[parameter.name()] = parameter.master();
    outputs[parameter.name() + ".compute"] = parameter.compute();
  }
  checkpoint::write_safetensors(arguments.at(2), outputs);
  std::cout << optim::compute_state_bytes(settings, parameters) << '\n';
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
