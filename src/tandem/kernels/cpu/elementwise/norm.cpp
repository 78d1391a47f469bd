#include <cfloat>
#include <cmath>

#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/elementwise/norm.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

HWY_INLINE float compute_mean(Floats sums, int64_t width) {
  return hn::ReduceSum(kFloats, sums) / static_cast<float>(width);
}

// `op` and `arrays` are passed by value, so that the compiler knows that no store aliases them.
template <class T>
void forward_row(Norm op, NormForward arrays, int64_t token) {
  const int64_t start = token * op.width;
  const auto* sublayer_output = static_cast<const T*>(arrays.sublayer_output);
  const auto dropout = RowDropout::from_token(op.dropout, token);
  Floats sums = splat(0);
  for_each_vector(op.width, [&](auto slice) HWY_ATTR {
    Floats x = slice.load(arrays.residual + start);
    if (sublayer_output != nullptr) {
      x += dropout(slice.add_optional(slice.load(sublayer_output + start), arrays.sublayer_bias),
                   slice.index);
      slice.store(x, arrays.sum + start);
    }
    sums += x;
  });
  const float* sum = (sublayer_output != nullptr ? arrays.sum : arrays.residual) + start;
  const float mean = op.subtract_mean ? compute_mean(sums, op.width) : 0;

  Floats squares = splat(0);
  for_each_vector(op.width, [&](auto slice) HWY_ATTR {
    const Floats x = slice.fill_tail(slice.load(sum) - splat(mean));
    squares = hn::MulAdd(x, x, squares);
  });
  const float rstd = 1 / (op.use_l2_norm ? std::sqrt(hn::ReduceSum(kFloats, squares)) + op.eps
                                         : std::sqrt(compute_mean(squares, op.width) + op.eps));

  for_each_vector(op.width, [&](auto slice) HWY_ATTR {
    const Floats y = slice.add_optional(
        (slice.load(sum) - splat(mean)) * splat(rstd) * slice.load(op.weight), arrays.bias);
    slice.store(y, static_cast<T*>(arrays.out) + start);
    if (op.fp32_output) slice.store(y, arrays.fp32_out + start);
  });
  arrays.mean[token] = mean;
  arrays.rstd[token] = rstd;
}

// sums: [3, width], the gradients of the weight, the bias and the sublayer bias.
template <class T>
void backward_row(Norm op, NormBackward arrays, int64_t token, float* sums) {
  const int64_t start = token * op.width;
  const float* d_fp32_out = arrays.d_fp32_out != nullptr ? arrays.d_fp32_out + start : nullptr;
  const auto load_d_out = [&](auto slice) HWY_ATTR {
    return slice.add_optional(slice.load(static_cast<const T*>(arrays.d_out) + start), d_fp32_out);
  };
  const Floats mean = splat(arrays.mean[token]), rstd = splat(arrays.rstd[token]);
  const auto load_normalized = [&](auto slice) HWY_ATTR {
    return (slice.load(arrays.sum + start) - mean) * rstd;
  };

  Floats mean_term = splat(0), variance_term = splat(0);
  for_each_vector(op.width, [&](auto slice) HWY_ATTR {
    const Floats x = load_normalized(slice), d_y = load_d_out(slice),
                 d_x = d_y * slice.load(op.weight);
    mean_term += d_x;
    variance_term = hn::MulAdd(d_x, x, variance_term);
    slice.add_to(d_y * x, sums);
    slice.add_to(d_y, sums + op.width);
  });
  // Normalization removes the gradient's components along the all-ones vector and along x.
  mean_term = splat(op.subtract_mean ? compute_mean(mean_term, op.width) : 0);
  // With `use_l2_norm`, the normalized row has L2 norm 1 - eps * rstd.
  const float l2_norm = std::max(1 - op.eps * arrays.rstd[token], FLT_EPSILON);
  variance_term = splat(hn::ReduceSum(kFloats, variance_term) /
                        (op.use_l2_norm ? l2_norm : static_cast<float>(op.width)));

  const float* d_downstream = arrays.d_sum != nullptr ? arrays.d_sum + start : nullptr;
  const auto dropout = RowDropout::from_token(op.dropout, token);
  for_each_vector(op.width, [&](auto slice) HWY_ATTR {
    const Floats d_x = load_d_out(slice) * slice.load(op.weight) - mean_term -
                       load_normalized(slice) * variance_term;
    const Floats d_sum = slice.add_optional(d_x * rstd, d_downstream);
    slice.store(d_sum, arrays.d_residual + start);
    const Floats d_sublayer_output = dropout(d_sum, slice.index);
    if (arrays.d_sublayer_output != nullptr)
      slice.store(d_sublayer_output, static_cast<T*>(arrays.d_sublayer_output) + start);
    slice.add_to(d_sublayer_output, sums + 2 * op.width);
  });
}

void forward(const Norm& op, const NormForward& arrays, Range tokens) {
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) forward_row<T>(op, arrays, t);
  });
}

void backward(const Norm& op, const NormBackward& arrays, Range tokens, float* sums) {
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t t = tokens.begin; t < tokens.end; ++t) backward_row<T>(op, arrays, t, sums);
  });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(forward);
HWY_EXPORT(backward);

void CpuBackend::norm(const Norm& op, const NormForward& arrays) {
  parallel_rows(op.token_count, op.width,
                [&](Range tokens) { HWY_DYNAMIC_DISPATCH(forward)(op, arrays, tokens); });
}

void CpuBackend::norm_backward(const Norm& op, const NormBackward& arrays) {
  parallel_sum_rows(
      op.token_count, op.width, {arrays.d_weight, arrays.d_bias, arrays.d_sublayer_bias},
      [&](Range tokens, float* sums) { HWY_DYNAMIC_DISPATCH(backward)(op, arrays, tokens, sums); });
}

}  // namespace tandem::kernels::cpu
#endif
