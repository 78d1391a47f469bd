#include "tandem/models/model.h"

namespace tandem::models {

Tensor Model::select_target_states(const Tensor& hidden_states, const Batch& batch) {
  return batch.target_indices.defined() ? hidden_states.index_select(0, batch.target_indices)
                                        : hidden_states;
}

Tensor Model::compute_hidden_states_at(const Tensor& token_indices, const Batch& batch,
                                       Context context) const {
  // A repeated index in `token_indices` would be computed twice.
  if (!supports_output_token_indices() || token_indices.size(0) >= batch.rows.get_token_count())
    return forward(batch, context).index_select(0, token_indices);
  context.output_token_indices = token_indices;
  return forward(batch, context);
}

std::optional<std::string> Model::get_non_generative_kind() const {
  if (dimensions().stack.attention.causal) return std::nullopt;
  return "a masked language model";
}

Predictions Model::predict(const Batch& batch, const Context& context) const {
  return {{select_target_states(forward(batch, context), batch), head()}};
}

}  // namespace tandem::models
