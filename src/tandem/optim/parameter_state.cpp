#include "tandem/optim/parameter_state.h"

#include "tandem/core/integers.h"

namespace tandem::optim {
namespace {

using enum OptimizerOptions::Name;

// Quantizing smaller tensors would save almost no memory.
constexpr int64_t kMinQuantizedSize = 65536;

struct BufferSpec {
  std::string name;
  std::vector<int64_t> shape;
  c10::ScalarType type = at::kFloat;
};

struct StateLayout {
  OptimizerOptions::Name rule;
  int64_t rows_per_part;  // of one fused part
  std::vector<BufferSpec> buffers;
};

// The buffers' names and shapes are part of the checkpoint format.
StateLayout make_state_layout(const OptimizerOptions& options, const ops::Parameter& parameter) {
  const ops::ParameterSpec& spec = parameter.spec();
  const bool is_matrix = spec.shape.size() > 1, is_hidden_matrix = is_matrix && !spec.is_embedding;
  const int64_t size = parameter.full_numel() / spec.fused_count;
  StateLayout layout{options.name == kMuon && !is_hidden_matrix ? kAdamW : options.name,
                     is_matrix ? spec.shape[0] / spec.fused_count : 1};
  if (layout.rule == kAdafactor) {
    layout.buffers = {{"row_moment", {spec.fused_count, layout.rows_per_part}},
                      {"column_moment", {spec.fused_count, size / layout.rows_per_part}}};
    return layout;
  }
  // Embeddings keep float32 moments. In a block with a frequent token's row, a rare token's first
  // moment would round back to the same code instead of decaying, and update its weights
  // indefinitely.
  const bool is_quantized = options.bits == 8 && is_hidden_matrix && size >= kMinQuantizedSize;
  for (const std::string name : {"first_moment", "second_moment"}) {
    layout.buffers.push_back({name, spec.shape, is_quantized ? at::kByte : at::kFloat});
    if (is_quantized) {
      layout.buffers.push_back(
          {name + "_scales", {spec.fused_count, ceil_div(size, kernels::kMomentBlockSize)}});
    }
    if (layout.rule == kMuon) break;
  }
  return layout;
}

}  // namespace

std::vector<ParameterState> make_parameter_states(const OptimizerOptions& options,
                                                  const ops::Parameter& parameter,
                                                  const ops::Weights& full_weights,
                                                  Optimizer::State& state) {
  const StateLayout layout = make_state_layout(options, parameter);
  const int64_t fused_count = parameter.spec().fused_count;
  const std::string prefix = parameter.name() + "/";
  for (const BufferSpec& buffer : layout.buffers) {
    state[prefix + buffer.name] = parameter.master().new_zeros(buffer.shape, buffer.type);
  }
  std::vector<ParameterState> parameter_states;
  for (int64_t part = 0; part < fused_count; ++part) {
    const auto get_part = [&](const at::Tensor& tensor) {
      return tensor.view({fused_count, layout.rows_per_part, -1})[part];
    };
    const auto get_buffer = [&](const std::string& name) {
      const auto found = state.find(prefix + name);
      return found != state.end() ? found->second.view({fused_count, -1})[part] : at::Tensor();
    };
    parameter_states.push_back(
        {.rule = layout.rule,
         .weight_decay = parameter.spec().decay ? options.weight_decay : 0,
         .weights = {get_part(full_weights.master), get_part(full_weights.compute),
                     get_part(full_weights.gradient)},
         .first = {get_buffer("first_moment"), get_buffer("first_moment_scales")},
         .second = {get_buffer("second_moment"), get_buffer("second_moment_scales")},
         .row_moment = get_buffer("row_moment"),
         .column_moment = get_buffer("column_moment")});
  }
  return parameter_states;
}

int64_t compute_moment_bytes(const OptimizerOptions& options, const ops::Parameter& parameter) {
  int64_t bytes = 0;
  for (const BufferSpec& buffer : make_state_layout(options, parameter).buffers) {
    bytes += c10::multiply_integers(buffer.shape) * c10::elementSize(buffer.type);
  }
  return bytes;
}

}  // namespace tandem::optim
