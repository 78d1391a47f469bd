#include "tandem/ops/check/kernel_cases.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/randint.h>
#include <ATen/ops/randn.h>

#include <cmath>
#include <format>

#include "tandem/ops/optimizer/update.h"
#include "tandem/ops/optimizer/update_reference.h"
#include "tandem/ops/reference.h"

namespace tandem::ops {
namespace {

// The dropout masks that an attention kernel generates, as [heads, tokens, max key length]. With
// zero queries and one-hot values, its output is `head_size` columns of the weights after dropout.
Tensor read_dropout_masks(const Tensor& q, const Tensor& kv, const AttentionSpec& spec,
                          const VarlenLayout& layout, const TensorFunction& attend) {
  const at::NoGradGuard no_gradients;
  const int64_t head_size = q.size(1) / spec.head_count;
  const Tensor zero = q.new_zeros(q.sizes()), one_hot_kv = kv.new_zeros(kv.sizes());
  const Tensor channels = at::arange(head_size, layout.positions.options());
  Tensors masks;
  for (int64_t first = 0; first < layout.segments[0].key_length; first += head_size) {
    runtime::split_heads(zero, one_hot_kv, spec.head_count)
        .v.copy_(layout.positions.view({-1, 1, 1}).eq(channels.add(first)));
    masks.push_back(attend({zero, one_hot_kv})[0].view({-1, spec.head_count, head_size}).ne(0));
  }
  return at::cat(masks, 2).transpose(0, 1);
}

// Some libraries round the dropout rate to sixteenths. Steps of 1/256 are accepted.
void validate_dropout_rate(const Tensor& masks, const AttentionSpec& spec,
                           const VarlenLayout& layout) {
  const at::NoGradGuard no_gradients;
  double count = 0;
  for (const kernels::Segment& segment : layout.segments) {
    const Tensor visible = reference::compute_additive_mask(spec, layout, segment)[0].isfinite();
    count += spec.head_count * visible.sum().item<double>();
  }
  const double rate = spec.dropout.rate, actual = 1 - masks.sum().item<double>() / count;
  if (std::abs(actual - rate) > 1.0 / 256 + 5 * std::sqrt(rate * (1 - rate) / count)) {
    throw std::runtime_error(
        std::format("it drops {:.4f} of the weights, not {:.4f}", actual, rate));
  }
}

class CaseBuilder {
 public:
  CaseBuilder(c10::Device device, kernels::Type type, int64_t token_count)
      : device_(device),
        type_(runtime::to_scalar_type(type)),
        is_timed_(token_count > 0),
        token_count_(is_timed_ ? token_count : kCheckedTokenCount) {}

  KernelCase operator()(const kernels::Linear& op) {
    constexpr int64_t kMaxWeightCount = 1 << 24;
    // A multiple of 128 rows is omitted, which preserves the alignment.
    const int64_t excess =
        is_timed_ ? 0 : std::max<int64_t>(0, op.out_features - kMaxWeightCount / op.in_features);
    const int64_t out = op.out_features - excess / 128 * 128, rank = op.is_plain() ? 1 : 16;
    const auto p =
        declare_parameters({{out, op.in_features}, {out}, {rank, op.in_features}, {out, rank}},
                           1 / std::sqrt(op.in_features));
    if (!op.is_plain()) p[0]->adapters = {{p[2], p[3], /*scale=*/4}};
    case_.inputs = {make_random_normal({token_count_, op.in_features}, type_)};
    case_.has_backward = !op.fp32_output;
    case_.fused = [p, fp32_output = op.fp32_output](const Tensors& x) {
      return Tensors{fp32_output ? compute_logits(x[0], {p[0], p[1]}) : linear(x[0], *p[0], p[1])};
    };
    case_.reference = [p](const Tensors& x) {
      Tensor y = reference::linear(x[0], *p[0], p[1]);
      for (const auto& [down, up, scale] : p[0]->adapters) {
        y = y.add(reference::linear(reference::linear(x[0], *down, nullptr), *up, nullptr), scale);
      }
      return Tensors{y};
    };
    case_.flops = 6.0 * token_count_ * op.in_features * out;
    return case_;
  }

  KernelCase operator()(const kernels::Embedding& op) {
    const int64_t vocab_size = is_timed_ ? token_count_ : 50;
    const VarlenLayout layout = make_layout(token_count_);
    // Only a frozen embedding is read in bf16 or fp16.
    const auto p = declare_parameters({{vocab_size, op.width}, {token_count_, op.width}}, 1,
                                      type_ != at::kFloat);
    const Tensor ids = make_random_ids(token_count_, vocab_size);
    const auto bind = [&](auto function) {
      return [=, dropout = make_dropout(op.dropout)](const Tensors&) {
        return Tensors{function(ids, *p[0], p[1], dropout, layout)};
      };
    };
    case_.bytes = 32.0 * token_count_ * op.width;
    return finish(bind(embed), bind(reference::embed));
  }

  KernelCase operator()(const kernels::Norm& op) {
    const auto p = declare_parameters({{op.width}, {op.width}, {op.width}});
    const NormSpec spec{p[0], p[1], op.eps, op.subtract_mean, op.use_l2_norm, op.fp32_output};
    case_.inputs = {make_random_normal({token_count_, op.width}, at::kFloat).add_(1),
                    make_random_normal({token_count_, op.width}, type_)};
    const auto bind = [&](auto function) {
      return [=, layout = make_layout(token_count_),
              dropout = make_dropout(op.dropout)](const Tensors& x) {
        const NormResult result = function(x[0], {x[1], p[2], dropout}, spec, layout);
        return Tensors{result.sum, result.out};
      };
    };
    case_.bytes =
        (4.0 * get_element_bytes() + (op.fp32_output ? 24 : 20)) * token_count_ * op.width;
    return finish(bind(add_norm), bind(reference::add_norm));
  }

  KernelCase operator()(const kernels::Rope& op) {
    declare_parameters({{1}});
    const int64_t head_count = op.width / op.head_size;
    // All heads rotate, or those of q and k among q, k and v, or those of k among k and v.
    const int64_t part_count =
        op.rotated_head_count == head_count ? 1 : head_count / (head_count - op.rotated_head_count);
    const Rope rope(make_layout(token_count_), op.rotary_dim, op.is_neox_style, /*base=*/10000);
    case_.inputs = {make_random_normal({token_count_, op.width}, type_)};
    const bool has_norm = op.normalized_head_count > 0;
    if (has_norm) case_.inputs.push_back(make_random_normal({op.head_size}, at::kFloat));
    const auto bind = [&](auto function) {
      return [=, eps = op.eps](const Tensors& x) {
        return Tensors{function(x[0], head_count / part_count, rope, part_count,
                                {has_norm ? x[1] : Tensor(), eps})};
      };
    };
    case_.bytes = (has_norm ? 5.0 : 4.0) * get_element_bytes() * token_count_ * op.width;
    return finish(bind(apply_rope), bind(reference::apply_rope));
  }

  KernelCase operator()(const kernels::Attention& op) {
    // The reference materializes every score, so it gets two key heads and a bounded length.
    const double max_score_count = device_.is_cuda() ? 1 << 24 : 1 << 14;
    const int64_t group_size = op.k.queries_per_kv_head,
                  heads = is_timed_ ? op.head_count : std::min(op.head_count, 2 * group_size);
    const int64_t length =
        std::min<int64_t>(op.sequences.max_key_length - (is_timed_ ? 0 : 3),
                          is_timed_ ? token_count_ : std::sqrt(max_score_count / heads));
    const VarlenLayout layout = make_attention_layout(op, length);
    const auto p = declare_parameters({{kBucketCount, heads}});
    AttentionSpec spec{.head_count = heads,
                       .scale = op.scale,
                       .causal = op.causal,
                       .dropout = make_dropout(op.dropout),
                       .local_mask = op.local_mask};
    if (op.bias != nullptr)
      spec.bias = {p[0], make_random_ids(2 * layout.max_key_length - 1, kBucketCount)};
    const kernels::Segment& last = layout.segments.back();
    const double query_scale = 1 / (op.scale * std::sqrt(op.head_size));
    case_.inputs = {
        make_random_normal({layout.get_token_count(), heads * op.head_size}, type_)
            .mul_(query_scale),
        make_random_normal(
            {last.key_begin + last.key_length, 2 * heads / group_size * op.head_size}, type_)};
    case_.has_backward = op.sequences.is_training;
    case_.fused = [=, is_packed = !is_timed_ && op.q.stride == 3 * op.head_count * op.head_size &&
                                  layout.is_square](const Tensors& x) {
      return Tensors{is_packed ? self_attention(at::cat(x, 1), spec, layout)
                               : cross_attention(x[0], x[1], spec, layout)};
    };
    Tensor masks;
    if (layout.has_dropout(spec.dropout) && !is_timed_) {
      masks = read_dropout_masks(case_.inputs[0], case_.inputs[1], spec, layout, case_.fused);
      validate_dropout_rate(masks, spec, layout);
    }
    case_.reference = [=](const Tensors& x) {
      return Tensors{reference::attention(
          runtime::repeat_kv_heads(runtime::split_heads(x[0], x[1], heads)), spec, layout, masks)};
    };
    case_.flops = (case_.has_backward ? (op.causal ? 7.0 : 14.0) : 4.0) * layout.get_token_count() *
                  length * heads * op.head_size;
    return case_;
  }

  KernelCase operator()(const kernels::Activation& op) {
    const int64_t column_count = op.gated ? 2 * op.width : op.width;
    const auto p = declare_parameters({{column_count}});
    const ActivationSpec spec{op.kind, op.gated, make_dropout(op.dropout)};
    case_.inputs = {make_random_normal({token_count_, column_count}, type_)};
    const auto bind = [&](auto function) {
      return [=, layout = make_layout(token_count_)](const Tensors& x) {
        return Tensors{function(x[0], p[0], spec, layout)};
      };
    };
    case_.bytes = (3.0 * column_count + 2 * op.width) * get_element_bytes() * token_count_;
    return finish(bind(activate), bind(reference::activate));
  }

  KernelCase operator()(const kernels::CrossEntropy& op) {
    constexpr int64_t kWidth = 16, kCheckedRowCount = 19;
    const int64_t row_count = is_timed_ ? std::max<int64_t>(1, token_count_ / 8) : kCheckedRowCount;
    const auto p = declare_parameters({{op.class_count, kWidth}}, 0.5);
    const Tensor targets = make_random_ids(row_count, op.class_count);
    case_.inputs = {make_random_normal({row_count, kWidth}, type_)};
    const auto bind = [&](auto function) {
      return [=, z_loss = op.z_loss](const Tensors& x) {
        return Tensors{function(x[0], {p[0], nullptr, z_loss}, targets, /*scale=*/1).scaled_loss};
      };
    };
    // Its three GEMMs also pass over the logits.
    case_.bytes = 5.0 * get_element_bytes() * row_count * op.class_count;
    return finish(bind(linear_cross_entropy), bind(reference::linear_cross_entropy));
  }

  KernelCase operator()(const kernels::OptimizerStep& op) {
    using enum kernels::OptimizerStep::Rule;
    constexpr int64_t kColumnCount = 1027;
    const int64_t row_count = is_timed_ ? token_count_ : 11, size = row_count * kColumnCount;
    case_.has_backward = false;
    // The weights, the gradient, and each moment's values and scales.
    case_.inputs = {make_random_normal({row_count, kColumnCount}, at::kFloat),
                    make_random_normal({row_count, kColumnCount}, at::kFloat)};
    for (const int64_t factored_size : {row_count, kColumnCount}) {
      const auto make_random_positive = [&](int64_t count) {
        return make_random_normal({count}, at::kFloat).abs_().add_(0.5);
      };
      case_.inputs.push_back(
          op.quantized ? make_random_ids(size, 128).add_(128).to(at::kByte)
                       : make_random_positive(op.rule == kFactored ? factored_size : size));
      case_.inputs.push_back(make_random_positive(ceil_div(size, kernels::kMomentBlockSize)));
    }
    const Tensor copy = case_.inputs[0].to(type_);
    const auto bind = [&](auto flat, auto sum, auto adam, auto factored, auto momentum,
                          auto apply) {
      return [=, is_timed = is_timed_](Tensors x) {
        for (size_t i = 0; !is_timed && i < x.size(); ++i) x[i] = x[i].clone();
        const Weights weights{
            x[0], copy.scalar_type() == at::kFloat ? x[0] : (is_timed ? copy : copy.clone()), x[1]};
        const Moment first{x[2], op.quantized ? x[3] : Tensor()},
            second{x[4], op.quantized ? x[5] : Tensor()};
        if (op.rule == kFlatAdamW) {
          x.push_back(sum(x[1].view(-1)));
          flat({x[0].view(-1), weights.compute.view(-1), x[1].view(-1), x[2], x[4]},
               {.step = 3,
                .lr = 0.5,
                .beta1 = 0.9,
                .beta2 = 0.95,
                .eps = 1e-8,
                .weight_decay = 0.1,
                .gradient_scale = 0.7});
        } else {
          const Norms norms =
              op.rule == kAdam ? adam(weights, first, second,
                                      {.gradient_scale = 0.7,
                                       .beta1 = 0.9,
                                       .beta2 = 0.95,
                                       .eps = 1e-2,
                                       .bias_correction2 = 0.5,
                                       .weight_decay = 0.1})
              : op.rule == kFactored
                  ? factored(weights, x[2], x[4], {.gradient_scale = 0.7, .beta = 0.8, .eps = 1e-8})
                  : momentum(weights, first, {.gradient_scale = 0.7, .momentum = 0.9});
          apply(weights, norms.weights.div(norms.weights.add(1)), norms.weights.div(norms.update));
        }
        x.push_back(weights.compute);
        return x;
      };
    };
    const double moment_bytes = (op.rule == kMomentum ? 2 : 4) * (op.quantized ? 1 : 4);
    const double other_bytes = op.rule == kFlatAdamW ? 20 : 28;
    case_.bytes =
        size * ((op.rule == kFactored ? 4 : moment_bytes) + other_bytes + get_element_bytes());
    return finish(bind(adamw, sum_squares, compute_adam_update, compute_factored_update,
                       compute_momentum_update, apply_update),
                  bind(reference::adamw, reference::sum_squares, reference::compute_adam_update,
                       reference::compute_factored_update, reference::compute_momentum_update,
                       reference::apply_update));
  }

 private:
  static constexpr int64_t kCheckedTokenCount = 72, kBucketCount = 32;

  int64_t get_element_bytes() const { return c10::elementSize(type_); }

  Tensor make_random_normal(at::IntArrayRef shape, c10::ScalarType type) const {
    return at::randn(shape, at::device(device_).dtype(type));
  }
  Tensor make_random_ids(int64_t count, int64_t bound) const {
    return at::randint(bound, {count}, at::device(device_).dtype(at::kInt));
  }

  std::vector<Parameter*> declare_parameters(const std::vector<std::vector<int64_t>>& shapes,
                                             double init_std = 1, bool freeze_first = false) const {
    Parameters& parameters = *case_.parameters;
    std::vector<Parameter*> declared;
    declared.reserve(shapes.size());
    for (const auto& shape : shapes)
      declared.push_back(&parameters.declare("", {.shape = shape, .row_multiple = 128}));
    if (freeze_first) parameters.freeze(*declared[0]);
    parameters.allocate({device_, runtime::to_precision(type_)}, /*gradients=*/true);
    for (const Parameter* parameter : declared) {
      parameter->compute().normal_(0, init_std);
      if (parameter->has_master()) parameter->master().copy_(parameter->compute());
    }
    return declared;
  }

  static Dropout make_dropout(const kernels::Dropout& masks) { return {masks.get_rate(), "check"}; }

  VarlenLayout make_layout(const std::vector<kernels::Segment>& segments,
                           bool training = true) const {
    std::vector<int32_t> keys(training ? segments.back().query_begin + segments.back().query_length
                                       : 0);
    for (size_t i = 0; i < keys.size(); ++i) keys[i] = RandomKey().bits(i);
    return {segments, keys, device_};
  }
  VarlenLayout make_layout(int64_t length) const { return make_layout({{0, length, 0, length}}); }

  // One sequence of the full length and some short ones, or for timing only full ones. With a KV
  // cache, only their last tokens are queries.
  VarlenLayout make_attention_layout(const kernels::Attention& op, int64_t length) const {
    const bool cached = !op.sequences.has_contiguous_keys;
    const std::vector<int64_t> lengths =
        is_timed_ ? std::vector(token_count_ / length, length)
                  : std::vector<int64_t>{length, 1, std::min<int64_t>(length, 37),
                                         std::min<int64_t>(length, 5)};
    const int64_t prefix_length =
        std::max<int64_t>(1, length - op.local_mask.grid_size * op.local_mask.grid_size);
    std::vector<kernels::Segment> segments;
    int64_t query_begin = 0, key_begin = 0;
    for (const int64_t key_length : lengths) {
      const int64_t query_length = cached ? ceil_div(key_length, 8) : key_length;
      segments.push_back({query_begin, query_length, key_begin, key_length, prefix_length});
      query_begin += query_length;
      key_begin += key_length + (cached ? 3 : 0);
    }
    return make_layout(segments, op.sequences.is_training);
  }

  KernelCase finish(TensorFunction fused, TensorFunction reference) {
    case_.fused = std::move(fused);
    case_.reference = std::move(reference);
    return case_;
  }

  c10::Device device_;
  c10::ScalarType type_;
  bool is_timed_;
  int64_t token_count_;
  KernelCase case_;
};

}  // namespace

KernelCase make_kernel_case(c10::Device device, const kernels::Op& op, int64_t token_count) {
  return std::visit(
      [&](const auto& any) { return CaseBuilder(device, any.type, token_count)(any); }, op);
}

}  // namespace tandem::ops
