#include <numbers>

#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/elementwise/activation.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

// Each activation returns both; the compiler eliminates the one that a kernel does not use.
struct ValueAndDerivative {
  Floats value, derivative;
};

// x * sigmoid(u), given -u * log2(e) and du/dx.
template <class T>
HWY_INLINE ValueAndDerivative apply_sigmoid_gate(Floats x, Floats exponent, Floats u_derivative) {
  const Floats exp_minus_u =
      exp2<T>(hn::Min(exponent, splat(126.5F)));  // its reciprocal flushes to zero
  const Floats gate = splat(1) / (splat(1) + exp_minus_u);
  const Floats value = x * gate;
  return {value, hn::MulAdd(value * (exp_minus_u * gate), u_derivative, gate)};
}

struct Silu {
  template <class T>
  HWY_INLINE ValueAndDerivative operator()(T /*result*/, Floats x) const {
    return apply_sigmoid_gate<T>(x, x * splat(-kLog2E), splat(1));
  }
};

// (1 + tanh(z)) / 2 = sigmoid(2 z)
struct GeluTanh {
  template <class T>
  HWY_INLINE ValueAndDerivative operator()(T /*result*/, Floats x) const {
    constexpr double kLinear = 2 * std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
    constexpr double kCubic = kLinear * 0.044715;
    const Floats square = x * x;
    return apply_sigmoid_gate<T>(
        x, x * evaluate_polynomial(square, -kLinear * kLog2E, -kCubic * kLog2E),
        evaluate_polynomial(square, kLinear, 3 * kCubic));
  }
};

struct Gelu {
  template <class T>
  HWY_INLINE ValueAndDerivative operator()(T /*result*/, Floats x) const {
    constexpr float kPeakDensity = std::numbers::inv_sqrtpi / std::numbers::sqrt2;
    const Floats gaussian = exp2<T>(x * x * splat(-kLog2E / 2));
    // The normal distribution's tail past |x|: a minimax fit, within a relative 2e-7.
    const Floats t = splat(1) / hn::MulAdd(hn::Abs(x), splat(0.3125F), splat(1));
    const Floats tail =
        gaussian * t *
        evaluate_polynomial(t, 0.124666326F, 0.124845803F, 0.110010624F, 0.10434939F,
                            -0.00264153327F, 0.138417825F, -0.134730458F, 0.0350821204F);
    const Floats cdf = hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
    return {x * cdf, hn::MulAdd(x * splat(kPeakDensity), gaussian, cdf)};
  }
};

struct Relu {
  template <class T>
  HWY_INLINE ValueAndDerivative operator()(T /*result*/, Floats x) const {
    const auto is_inactive = x <= splat(0);  // false for NaN, which passes through
    return {hn::IfThenZeroElse(is_inactive, x), hn::IfThenZeroElse(is_inactive, splat(1))};
  }
};

// tanh(x) = 2 sigmoid(2 x) - 1
struct Tanh {
  template <class T>
  HWY_INLINE ValueAndDerivative operator()(T /*result*/, Floats x) const {
    // The difference cancels near 0, so this uses float32 precision for either type.
    const Floats exp_minus_u = exp2<float>(hn::Min(x * splat(-2 * kLog2E), splat(126.5F)));
    const Floats value = splat(2) / (splat(1) + exp_minus_u) - splat(1);
    return {value, hn::NegMulAdd(value, value, splat(1))};
  }
};

struct Identity {
  template <class T>
  HWY_INLINE ValueAndDerivative operator()(T /*result*/, Floats x) const {
    return {x, splat(1)};
  }
};

// One vector of a token's row.
struct VectorContext {
  int64_t input_offset, output_offset;  // the row's offsets in x and in the result
  ValueAndDerivative activated;
  Floats multiplier;  // the second half of x for a gated op, and otherwise 1
  const RowDropout& dropout;
};

// Calls visit(type, slice, context) for every vector of `tokens`.
template <class Visit>
HWY_INLINE void for_each_activation(Activation op, Range tokens, Visit visit) {
  const float* multiplier_bias = op.bias != nullptr ? op.bias + op.width : nullptr;
  const auto run = [&](auto function) HWY_ATTR {
    dispatch_type(op.type, [&]<class T>(T type) HWY_ATTR {
      for (int64_t t = tokens.begin; t < tokens.end; ++t) {
        const int64_t output_offset = t * op.width,
                      input_offset = op.gated ? 2 * output_offset : output_offset;
        const T* x = static_cast<const T*>(op.x) + input_offset;
        const auto dropout = RowDropout::from_token(op.dropout, t);
        for_each_vector(op.width, [&](auto slice) HWY_ATTR {
          slice.prefetch_ahead(x);
          const ValueAndDerivative activated =
              function(type, slice.add_optional(slice.load(x), op.bias));
          const Floats multiplier =
              op.gated ? slice.add_optional(slice.load(x + op.width), multiplier_bias) : splat(1);
          visit(type, slice,
                VectorContext{input_offset, output_offset, activated, multiplier, dropout});
        });
      }
    });
  };
  switch (op.kind) {
    case ActivationKind::kGeluTanh:
      return run(GeluTanh{});
    case ActivationKind::kGelu:
      return run(Gelu{});
    case ActivationKind::kRelu:
      return run(Relu{});
    case ActivationKind::kSilu:
      return run(Silu{});
    case ActivationKind::kTanh:
      return run(Tanh{});
    case ActivationKind::kIdentity:
      return run(Identity{});
  }
}

HWY_FLATTEN void forward(const Activation& op, void* out, Range tokens) {
  for_each_activation(
      op, tokens, [=]<class T>(T, auto slice, const VectorContext& context) HWY_ATTR {
        slice.store(context.dropout(context.activated.value * context.multiplier, slice.index),
                    static_cast<T*>(out) + context.output_offset);
      });
}

HWY_FLATTEN void backward(const Activation& op, const void* d_out, void* d_x, Range tokens,
                          float* sums) {
  const int64_t multiplier_offset = op.gated ? op.width : 0;
  for_each_activation(
      op, tokens, [=]<class T>(T, auto slice, const VectorContext& context) HWY_ATTR {
        const auto store_gradient = [&](Floats gradient, int64_t column) HWY_ATTR {
          slice.store(gradient, static_cast<T*>(d_x) + context.input_offset + column);
          slice.add_to(gradient, sums + column);
        };
        const T* row = static_cast<const T*>(d_out) + context.output_offset;
        slice.prefetch_ahead(row);
        const Floats d_value = context.dropout(slice.load(row), slice.index);
        store_gradient(d_value * context.multiplier * context.activated.derivative, 0);
        if (multiplier_offset > 0)
          store_gradient(d_value * context.activated.value, multiplier_offset);
      });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(forward);
HWY_EXPORT(backward);

void CpuBackend::activation(const Activation& op, void* out) {
  parallel_rows(op.token_count, op.width,
                [&](Range tokens) { HWY_DYNAMIC_DISPATCH(forward)(op, out, tokens); });
}

void CpuBackend::activation_backward(const Activation& op, const void* d_out, void* d_x,
                                     float* d_bias) {
  const int64_t column_count = op.gated ? 2 * op.width : op.width;
  parallel_sum_rows(op.token_count, column_count, {d_bias}, [&](Range tokens, float* sums) {
    HWY_DYNAMIC_DISPATCH(backward)(op, d_out, d_x, tokens, sums);
  });
}

}  // namespace tandem::kernels::cpu
#endif
