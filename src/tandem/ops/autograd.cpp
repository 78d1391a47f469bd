#include "tandem/ops/autograd.h"

#include <ATen/ops/empty.h>
#include <c10/core/AutogradState.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include <map>
#include <ranges>
#include <utility>

namespace tandem::ops {
namespace {

using torch::autograd::AutogradContext;

struct AutogradNodeState : torch::CustomClassHolder {
  Tensors outputs;
  std::vector<Parameter*> parameters;
  TensorFunction backward;
  std::vector<size_t> defined_inputs;
};

struct AutogradNode : torch::autograd::Function<AutogradNode> {
  static Tensors forward(AutogradContext* context, at::TensorList /*inputs*/,
                         const c10::intrusive_ptr<AutogradNodeState>& state) {
    context->set_materialize_grads(false);
    context->saved_data["record"] = c10::IValue::make_capsule(state);
    // The aliases get the autograd history, so a backward function may capture an output without a
    // reference cycle.
    Tensors outputs = std::move(state->outputs);
    for (Tensor& output : outputs) output = output.tensor_data();
    return outputs;
  }

  static Tensors backward(AutogradContext* context, Tensors gradients) {
    const auto state = c10::static_intrusive_pointer_cast<AutogradNodeState>(
        context->saved_data["record"].toCapsule());
    for (Tensor& gradient : gradients) {
      if (gradient.defined()) gradient = gradient.contiguous();
    }
    // Destroying the function frees the activations that it captured.
    const Tensors all_gradients = std::exchange(state->backward, nullptr)(gradients);
    for (Parameter* parameter : state->parameters) parameter->release();
    Tensors input_gradients;
    for (const size_t index : state->defined_inputs)
      input_gradients.push_back(all_gradients.at(index));
    input_gradients.resize(input_gradients.size() + 2);  // no gradients for the anchor and `state`
    return input_gradients;
  }
};

// Parameters are not autograd leaves, so this dummy input adds their ops to the graph.
const Tensor& get_anchor() {
  static const Tensor tensor = at::empty({0}).requires_grad_();
  return tensor;
}

// Collects the parameters used by a pass that will be recomputed.
thread_local std::vector<Parameter*>* used_parameters = nullptr;

// Returns the parameters that `run` used. A pending use of each prevents a shared parameter's
// gradient from being reported as ready between two recomputations.
std::vector<Parameter*> run_without_grad(const std::function<void()>& run) {
  std::vector<Parameter*> parameters;
  const at::NoGradGuard no_gradients;
  used_parameters = &parameters;
  const std::unique_ptr<void, void (*)(void*)> reset_guard(
      &parameters, [](void*) { used_parameters = nullptr; });
  run();
  return parameters;
}

Tensor attach_gradient_buffer(Parameter& parameter, const Tensor& values) {
  if (parameter.frozen()) return values;
  return make_autograd_node({}, {values}, {&parameter}, [&parameter](const Tensors& gradients) {
    if (gradients[0].defined()) parameter.gradient().add_(gradients[0]);
    return Tensors{};
  })[0];
}

}  // namespace

Tensors make_autograd_node(const Tensors& inputs, Tensors outputs,
                           std::vector<Parameter*> parameters, TensorFunction backward) {
  std::erase(parameters, nullptr);
  if (!at::GradMode::is_enabled()) {
    if (used_parameters != nullptr) {
      used_parameters->insert(used_parameters->end(), parameters.begin(), parameters.end());
    }
    return outputs;
  }
  for (Parameter* parameter : parameters) parameter->add_pending_use();
  const auto state = c10::make_intrusive<AutogradNodeState>();
  state->outputs = std::move(outputs);
  state->parameters = std::move(parameters);
  state->backward = std::move(backward);
  Tensors edges;
  for (size_t index = 0; index < inputs.size(); ++index) {
    if (!inputs[index].defined()) continue;
    state->defined_inputs.push_back(index);
    edges.push_back(inputs[index]);
  }
  edges.push_back(get_anchor());
  return AutogradNode::apply(at::TensorList(edges), state);
}

Tensor get_master_with_grad(Parameter& parameter) {
  return attach_gradient_buffer(parameter, parameter.master());
}

Tensor get_compute_with_grad(Parameter& parameter) {
  return attach_gradient_buffer(parameter, parameter.compute());
}

Tensors recompute(const TensorFunction& function, const Tensors& inputs) {
  if (!at::GradMode::is_enabled()) return function(inputs);
  Tensors outputs;
  const auto parameters = run_without_grad([&] { outputs = function(inputs); });
  return make_autograd_node(inputs, outputs, parameters,
                            [function, inputs](const Tensors& gradients) {
                              const at::AutoGradMode with_gradients(true);
                              Tensors leaves = inputs, used, used_gradients;
                              for (Tensor& leaf : leaves) {
                                if (leaf.defined()) leaf = leaf.detach().requires_grad_();
                              }
                              const Tensors recomputed = function(leaves);
                              for (size_t index = 0; index < recomputed.size(); ++index) {
                                if (!gradients[index].defined()) continue;
                                used.push_back(recomputed[index]);
                                used_gradients.push_back(gradients[index]);
                              }
                              backward(used, used_gradients);
                              for (Tensor& leaf : leaves) {
                                if (leaf.defined()) leaf = Tensor(leaf.grad());
                              }
                              return leaves;
                            });
}

Tensor run_reversible_layers(const std::vector<ResidualFunction>& functions, const Tensor& x,
                             bool reconstruct_inputs) {
  Tensor x1 = x, x2 = x;
  const auto forward = [&] {
    for (const ResidualFunction& function : functions) {
      x1 = std::exchange(x2, x1.add(function(x2)));
    }
  };
  if (!reconstruct_inputs || !at::GradMode::is_enabled()) {
    forward();
    return x1.lerp(x2, 0.5);
  }
  const auto parameters = run_without_grad(forward);
  const auto reverse_layers = [functions, x1, x2](const Tensors& d) mutable {
    Tensor d_x1 = d[0].mul(0.5), d_x2 = d_x1;
    for (const ResidualFunction& function : std::views::reverse(functions)) {
      const Tensor input = x1.detach().requires_grad_();
      Tensor function_output;
      {
        const at::AutoGradMode with_gradients(true);
        function_output = function(input);
      }
      backward({function_output}, {d_x2});
      x2 = std::exchange(x1, x2.sub(function_output));
      d_x1 = std::exchange(d_x2, d_x1.add(input.grad()));
    }
    return Tensors{d_x1.add(d_x2)};
  };
  return make_autograd_node({x}, {x1.lerp(x2, 0.5).detach()}, parameters, reverse_layers)[0];
}

const Tensor& get_unit_gradient(const Tensor& like) {
  // Never destroyed, since CUDA may shut down first.
  static auto& units = *new std::map<std::pair<c10::DeviceType, c10::ScalarType>, Tensor>();
  Tensor& unit = units[{like.device().type(), like.scalar_type()}];
  if (!unit.defined()) unit = like.new_ones({});
  return unit;
}

bool is_unit_gradient(const Tensor& gradient) {
  return gradient.is_alias_of(get_unit_gradient(gradient));
}

IsolatedPass::IsolatedPass() : used_parameters_(std::exchange(used_parameters, nullptr)) {}

IsolatedPass::~IsolatedPass() { used_parameters = used_parameters_; }

void backward(const Tensors& outputs, Tensors gradients) {
  for (size_t i = gradients.size(); i < outputs.size(); ++i) {
    gradients.push_back(get_unit_gradient(outputs[i]));
  }
  // The pass, and with it `on_gradient_ready`, runs on the calling thread on every device.
  c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const auto restore = c10::make_scope_exit([&, was_enabled = state.get_multithreading_enabled()] {
    state.set_multithreading_enabled(was_enabled);
  });
  state.set_multithreading_enabled(false);
  torch::autograd::backward(outputs, gradients);
}

}  // namespace tandem::ops
