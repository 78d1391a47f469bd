// Linear layers on one rank's weights, with their LoRA adapters.
#include <ATen/ops/cat.h>

#include "tandem/ops/autograd.h"
#include "tandem/ops/parallel/local.h"
#include "tandem/ops/pointers.h"
#include "tandem/ops/reference.h"

namespace tandem::ops {
namespace {

// The adapters of all projections of one input. Their `down` matrices are stacked, so that each
// pass reads x or writes d_x once. Every sum happens in a GEMM's epilogue.
class StackedAdapters {
 public:
  explicit StackedAdapters(std::span<const Projection> projections) {
    for (size_t output = 0; output < projections.size(); ++output) {
      const Parameter& weight = *projections[output].weight;
      for (size_t part = 0; part < weight.adapters.size(); ++part) {
        const Adapter& adapter = weight.adapters[part];
        if (adapter.down == nullptr) continue;
        const int64_t rank = adapter.down->compute().size(0), size = adapter.up->compute().size(0);
        entries_.push_back({adapter, output, static_cast<int64_t>(part) * size, size, rank_, rank});
        rank_ += rank;
      }
    }
  }

  bool empty() const { return entries_.empty(); }

  void append_parameters(std::vector<Parameter*>& parameters) const {
    for (const Entry& entry : entries_) {
      parameters.insert(parameters.end(), {entry.adapter.down, entry.adapter.up});
    }
  }

  // outputs += scale * (x down') up'
  void add_forward(kernels::Backend& backend, const Tensor& x, const Tensors& outputs) {
    Tensors downs;
    for (const Entry& entry : entries_) downs.push_back(entry.adapter.down->compute());
    down_ = downs.size() == 1 ? downs[0] : at::cat(downs);
    hidden_ = x.new_empty({x.size(0), rank_});
    backend.linear(make_down_op(x), get_pointer(x), get_pointer(down_), nullptr,
                   get_pointer(hidden_));
    for (const Entry& entry : entries_) {
      kernels::Linear op = make_up_op(entry, outputs);
      op.accumulate = true;
      backend.linear(op, get_column(hidden_, entry.first_hidden),
                     get_compute_pointer(entry.adapter.up), nullptr,
                     get_column(outputs[entry.output], entry.first_column));
    }
  }

  // Overwrites d_x.
  void run_backward(kernels::Backend& backend, const Tensor& x, const Tensors& d_outputs,
                    const Tensor& d_x) const {
    const Tensor d_hidden = hidden_.new_empty(hidden_.sizes());
    for (const Entry& entry : entries_) {
      const kernels::Linear op = make_up_op(entry, d_outputs);
      const void* d_y = get_column(d_outputs[entry.output], entry.first_column);
      backend.linear_input_gradient(op, d_y, get_compute_pointer(entry.adapter.up),
                                    get_column(d_hidden, entry.first_hidden));
      backend.linear_weight_gradient(op, d_y, get_column(hidden_, entry.first_hidden),
                                     get_gradient_pointer(entry.adapter.up), nullptr);
    }
    const Tensor d_down = entries_.size() == 1 ? entries_[0].adapter.down->gradient()
                                               : down_.new_zeros(down_.sizes(), at::kFloat);
    backend.linear_weight_gradient(make_down_op(x), get_pointer(d_hidden), get_pointer(x),
                                   get_float_pointer(d_down), nullptr);
    for (size_t i = 0; entries_.size() > 1 && i < entries_.size(); ++i) {
      const Entry& entry = entries_[i];
      entry.adapter.down->gradient().add_(d_down.narrow(0, entry.first_hidden, entry.rank));
    }
    backend.linear_input_gradient(make_down_op(x), get_pointer(d_hidden), get_pointer(down_),
                                  get_pointer(d_x));
  }

 private:
  struct Entry {
    Adapter adapter;
    size_t output;
    int64_t first_column, column_count;  // in that output
    int64_t first_hidden, rank;
  };

  static void* get_column(const Tensor& matrix, int64_t column) {
    return static_cast<char*>(get_pointer(matrix)) + column * matrix.element_size();
  }

  kernels::Linear make_down_op(const Tensor& x) const {
    return {to_kernel_type(x), x.size(0), x.size(1), rank_};
  }
  kernels::Linear make_up_op(const Entry& entry, const Tensors& outputs) const {
    return {.type = to_kernel_type(hidden_),
            .token_count = hidden_.size(0),
            .in_features = entry.rank,
            .out_features = entry.column_count,
            .input_stride = rank_,
            .output_stride = outputs[entry.output].size(1),
            .scale = static_cast<float>(entry.adapter.scale)};
  }

  std::vector<Entry> entries_;
  int64_t rank_ = 0;
  Tensor down_, hidden_;
};

kernels::Linear make_linear_op(const Tensor& x, const Parameter& weight, bool accumulate = false) {
  return {.type = to_kernel_type(x),
          .token_count = x.size(0),
          .in_features = x.size(1),
          .out_features = weight.compute().size(0),
          .int8 = weight.int8(),
          .accumulate = accumulate};
}

Tensors run_projections(kernels::Backend& backend, const Tensor& x,
                        const std::vector<Projection>& projections, StackedAdapters adapters) {
  const Tensor input = x.contiguous();
  Tensors outputs;
  std::vector<Parameter*> parameters;
  std::vector<kernels::Linear> linear_ops;
  bool needs_input = !adapters.empty();
  for (const auto& [weight, bias] : projections) {
    const kernels::Linear& op = linear_ops.emplace_back(make_linear_op(input, *weight));
    outputs.push_back(x.new_empty({op.token_count, op.out_features}));
    backend.linear(op, get_pointer(input), get_compute_pointer(weight), get_compute_pointer(bias),
                   get_pointer(outputs.back()));
    parameters.insert(parameters.end(), {weight, bias});
    needs_input |= !weight->frozen();
  }
  if (!adapters.empty()) adapters.add_forward(backend, input, outputs);
  adapters.append_parameters(parameters);

  const Tensor saved_input = needs_input ? input : Tensor();
  return make_autograd_node({input}, outputs, parameters, [=, &backend](const Tensors& d) {
    const Tensor d_x = d[0].new_empty({linear_ops[0].token_count, linear_ops[0].in_features});
    if (!adapters.empty()) adapters.run_backward(backend, saved_input, d, d_x);
    for (size_t i = 0; i < projections.size(); ++i) {
      const auto [weight, bias] = projections[i];
      kernels::Linear op = linear_ops[i];
      if (!weight->frozen()) {
        backend.linear_weight_gradient(op, get_pointer(d[i]), get_pointer(saved_input),
                                       get_gradient_pointer(weight), get_gradient_pointer(bias));
      } else if (bias != nullptr && !bias->frozen()) {
        bias->gradient().add_(d[i].sum(0, /*keepdim=*/false, at::kFloat));
      }
      op.accumulate = i > 0 || !adapters.empty();
      backend.linear_input_gradient(op, get_pointer(d[i]), get_compute_pointer(weight),
                                    get_pointer(d_x));
    }
    return Tensors{d_x};
  });
}

}  // namespace

Tensor local::linear(const Tensor& x, Parameter& weight, Parameter* bias) {
  kernels::Backend* backend = select_backend(x.device(), make_linear_op(x, weight));
  if (backend == nullptr) return reference::linear(x, weight, bias);
  return run_projections(*backend, x, {{&weight, bias}}, StackedAdapters({}))[0];
}

std::vector<Tensor> local::try_fused_projections(const Tensor& x,
                                                 const std::vector<Projection>& projections) {
  kernels::Backend* backend = nullptr;
  for (const auto& [weight, bias] : projections) {
    if (weight->is_tensor_parallel()) return {};
    backend = find_backend(x.device(), make_linear_op(x, *weight, /*accumulate=*/true));
    if (backend == nullptr) return {};
  }
  return run_projections(*backend, x, projections, StackedAdapters(projections));
}

void local::linear_fp32_output(const Tensor& x, const Head& head, const Tensor& out) {
  const kernels::Linear op{to_kernel_type(x), x.size(0), x.size(1), out.size(1),
                           /*fp32_output=*/true};
  if (kernels::Backend* backend = select_backend(x.device(), op)) {
    backend->linear(op, get_pointer(x), get_compute_pointer(head.weight), nullptr,
                    get_pointer(out));
  } else {
    const Tensor weight = head.weight->compute().to(at::kFloat);
    out.slice(1, 0, weight.size(0)).copy_(x.to(at::kFloat).mm(weight.t()));
  }
  if (head.bias != nullptr) out.slice(1, 0, head.bias->size()).add_(head.bias->master());
}

}  // namespace tandem::ops
