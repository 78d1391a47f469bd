#pragma once

#include <functional>

#include "tandem/ops/parameter.h"
#include "tandem/train/config/recipe.h"

namespace tandem::train {

// Sums a step's gradients over the ranks. This base class is for a single process.
class GradientReducer {
 public:
  virtual ~GradientReducer() = default;

  // Starts a step. Optionally returns a hook to call when a parameter's gradient is complete for
  // this rank's sequences.
  virtual std::function<void(ops::Parameter&)> begin_step() { return {}; }
  // Must leave the global gradient in the parts of the gradient buffer that this rank's optimizer
  // reads, and the global BatchLoss::sums in `loss_sums`.
  virtual void finish_reduction(const at::Tensor& /*loss_sums*/) {}
  // Returns the squared L2 norm of the global gradient.
  virtual at::Tensor compute_squared_norm(const at::Tensor& gradient);
  // Called after the optimizer has changed the weights.
  virtual void synchronize_weights() {}
};

std::unique_ptr<GradientReducer> make_gradient_reducer(const Recipe& recipe,
                                                       const distributed::DeviceMesh& mesh,
                                                       const ops::Parameters& parameters);

}  // namespace tandem::train
