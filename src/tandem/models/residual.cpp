#include "tandem/models/residual.h"

#include <memory>
#include <utility>

#include "tandem/ops/autograd.h"

namespace tandem::models {

Tensor apply_bias_dropout(const SublayerOutput& sublayer_output, const Context& context) {
  return ops::activate(sublayer_output.value, sublayer_output.bias,
                       {.dropout = sublayer_output.dropout}, context.layout);
}

SublayerOutput add_parallel_branches(const SublayerOutput& first, const SublayerOutput& second,
                                     const Context& context) {
  if (context.layout.has_dropout(second.dropout))
    return {apply_bias_dropout(first, context).add(apply_bias_dropout(second, context))};
  return {apply_bias_dropout(first, context).add(second.value), second.bias};
}

void Residual::operator+=(SublayerOutput sublayer_output) {
  TORCH_CHECK(!pending_output_.value.defined(),
              "two sublayer outputs were added with no norm between them");
  pending_output_ = std::move(sublayer_output);
}

Tensor Residual::norm(const ops::NormSpec& spec, const Context& context) {
  auto [sum, out] = ops::add_norm(sum_, std::exchange(pending_output_, {}), spec, context.layout);
  sum_ = std::move(sum);
  return out;
}

void Residual::select_tokens(const Tensor& indices) {
  sum_ = sum_.index_select(0, indices);
  if (pending_output_.value.defined())
    pending_output_.value = pending_output_.value.index_select(0, indices);
}

void Residual::pass_through(const Block& block, const Context& context) {
  if (!context.recompute) {
    block(*this, context);
    return;
  }
  // Only the tensors pass through `recompute`. The rest of the result is returned in
  // `output_state`, with an empty placeholder for each defined tensor.
  const auto output_state = std::make_shared<Residual>(Tensor());
  const auto run_on_tensors = [block, context, output_state,
                               input_state = *this](const ops::Tensors& inputs) {
    Residual x = input_state;
    for (size_t i = 0; i < inputs.size(); ++i) *x.get_tensors()[i] = inputs[i];
    block(x, context);
    ops::Tensors outputs;
    for (Tensor* tensor : x.get_tensors()) {
      if (tensor->defined()) outputs.push_back(std::exchange(*tensor, tensor->new_empty({0})));
    }
    *output_state = x;
    return outputs;
  };
  const ops::Tensors outputs =
      ops::recompute(run_on_tensors, {sum_, pending_output_.value, auxiliary_input});
  *this = *output_state;
  auto output = outputs.begin();
  for (Tensor* tensor : get_tensors()) {
    if (tensor->defined()) *tensor = *output++;
  }
}

}  // namespace tandem::models
