#include <cmath>
#include <numeric>
#include <vector>

#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/optim/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

// In double, where the square of any float fits.
double sum_squares_impl(const float* values, int64_t size) {
  const hn::ScalableTag<double> doubles;
  auto low_sums = hn::Zero(doubles), high_sums = hn::Zero(doubles);
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    slice.prefetch_ahead(values);
    const Floats x = slice.load(values);
    const auto low = hn::PromoteLowerTo(doubles, x), high = hn::PromoteUpperTo(doubles, x);
    low_sums = hn::MulAdd(low, low, low_sums);
    high_sums = hn::MulAdd(high, high, high_sums);
  });
  return hn::ReduceSum(doubles, low_sums + high_sums);
}

HWY_FLATTEN void adamw_impl(AdamW op, Range range) {
  const Floats decay = splat(1 - op.lr * op.weight_decay);
  const Floats step_size = splat(op.lr / op.bias_correction1);
  const Floats inverse_correction = splat(1 / std::sqrt(op.bias_correction2));
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for_each_vector(range.size(), [&](auto slice) HWY_ATTR {
      slice.index += range.begin;
      const Floats unscaled_gradient = slice.load(op.gradient),
                   gradient = unscaled_gradient * splat(op.gradient_scale);
      Floats first = slice.load(op.first_moment);
      first = hn::MulAdd(gradient - first, splat(op.one_minus_beta1), first);
      const Floats second = hn::MulAdd(gradient * splat(op.one_minus_beta2), gradient,
                                       slice.load(op.second_moment) * splat(op.beta2));
      const Floats update = first / hn::MulAdd(hn::Sqrt(second), inverse_correction, splat(op.eps));
      const Floats weight = hn::NegMulAdd(step_size, update, slice.load(op.master) * decay);
      // Most of an embedding's gradient is zero already, and this pass is bound by memory.
      if (!hn::AllTrue(kFloats, unscaled_gradient == splat(0))) slice.store(splat(0), op.gradient);
      slice.store(first, op.first_moment);
      slice.store(second, op.second_moment);
      slice.store(weight, op.master);
      if (op.compute != nullptr) slice.store(weight, static_cast<T*>(op.compute));
    });
  });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(sum_squares_impl);
HWY_EXPORT(adamw_impl);

constexpr int64_t kBlockSize = 1 << 17;

void CpuBackend::sum_squares(const float* values, int64_t size, double* sum) {
  std::vector<double> sums(ceil_div(size, kBlockSize));
  parallel_blocks(size, kBlockSize, [&](Range block) {
    sums[block.begin / kBlockSize] =
        HWY_DYNAMIC_DISPATCH(sum_squares_impl)(values + block.begin, block.size());
  });
  *sum = std::accumulate(sums.begin(), sums.end(), 0.0);
}

void CpuBackend::adamw(const AdamW& op) {
  parallel_blocks(op.size, kBlockSize,
                  [&](Range block) { HWY_DYNAMIC_DISPATCH(adamw_impl)(op, block); });
}

}  // namespace tandem::kernels::cpu
#endif
