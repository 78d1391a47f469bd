// The only interface to LibTorch's autograd, whose headers are slow to compile.
#pragma once

#include <ATen/core/grad_mode.h>

#include <functional>
#include <vector>

#include "tandem/ops/parameter.h"

namespace tandem::ops {

using Tensors = std::vector<Tensor>;
using TensorFunction = std::function<Tensors(const Tensors&)>;

// Returns aliases of `outputs` whose gradients are passed to `backward`. That runs once: it
// receives a dense gradient for each output (undefined for an unused one), adds to the gradient
// buffers of `parameters`, and returns a gradient for each input. Inputs may be undefined and
// parameters null. With gradients disabled, this returns `outputs`.
Tensors make_autograd_node(const Tensors& inputs, Tensors outputs,
                           std::vector<Parameter*> parameters, TensorFunction backward);

// Returns a parameter as an autograd input for ATen ops. Its gradient is added to the parameter's
// gradient buffer.
Tensor get_master_with_grad(Parameter& parameter);
Tensor get_compute_with_grad(Parameter& parameter);

// Activation checkpointing: returns function(inputs), saves only `inputs`, and runs `function`
// again in the backward pass.
Tensors recompute(const TensorFunction& function, const Tensors& inputs);

// Reversible residual layers: x1 = x2 = x, then (x1, x2) = (x2, x1 + f(x2)) for each f in
// `functions`. Returns the mean of x1 and x2. With `reconstruct_inputs` only the last pair is
// saved, and the backward pass inverts one layer at a time.
using ResidualFunction = std::function<Tensor(const Tensor&)>;
Tensor run_reversible_layers(const std::vector<ResidualFunction>& functions, const Tensor& x,
                             bool reconstruct_inputs);

// Without `gradients`, each output is a scalar and gets the unit gradient.
void backward(const Tensors& outputs, Tensors gradients = {});

// A cached scalar 1 for each device and dtype. A sum propagates its gradient unchanged, so an op
// can recognize this tensor without reading device memory.
const Tensor& get_unit_gradient(const Tensor& like);
bool is_unit_gradient(const Tensor& gradient);

// During its lifetime, this thread's ops are excluded from the pass that `recompute` is running.
class IsolatedPass {
 public:
  IsolatedPass();
  IsolatedPass(const IsolatedPass&) = delete;
  IsolatedPass& operator=(const IsolatedPass&) = delete;
  ~IsolatedPass();

 private:
  std::vector<Parameter*>* used_parameters_;
};

}  // namespace tandem::ops
