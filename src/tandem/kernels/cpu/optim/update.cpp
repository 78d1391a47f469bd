#include <cmath>
#include <numeric>
#include <vector>

#include "tandem/kernels/cpu/cpu_backend.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/optim/update.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/optim/moments-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

// Overwrites the gradient with the update, and sums the squares of one block in float32.
class UpdateWriter {
 public:
  HWY_INLINE UpdateWriter(const Weights& weights, int64_t first)
      : master_(weights.master + first), gradient_(weights.gradient + first) {}

  template <class Slice>
  HWY_INLINE Floats load_gradient(Slice slice) const {
    slice.prefetch_ahead(gradient_);
    return slice.load(gradient_);
  }
  template <class Slice>
  HWY_INLINE Floats load_weight(Slice slice) const {
    slice.prefetch_ahead(master_);
    return slice.load(master_);
  }
  template <class Slice>
  HWY_INLINE void store(Slice slice, Floats update, Floats weight) {
    slice.store(update, gradient_);
    update_squares_ = hn::MulAdd(update, update, update_squares_);
    weight_squares_ = hn::MulAdd(weight, weight, weight_squares_);
  }

  HWY_INLINE void add_to(SquaredNorms& sums) const {
    sums.update += hn::ReduceSum(kFloats, update_squares_);
    sums.weights += hn::ReduceSum(kFloats, weight_squares_);
  }

 private:
  const float* master_;
  float* gradient_;
  Floats update_squares_ = splat(0), weight_squares_ = splat(0);
};

HWY_FLATTEN void update_adam_block(const Weights& weights, Moment first_moment,
                                   Moment second_moment, const AdamUpdate& op, Range block,
                                   SquaredNorms& sums) {
  const Floats scale = splat(op.gradient_scale), eps = splat(op.eps);
  const Floats rate1 = splat(1 - op.beta1), rate2 = splat(1 - op.beta2), beta2 = splat(op.beta2);
  const Floats inverse_correction = splat(1 / std::sqrt(op.bias_correction2)),
               decay = splat(op.weight_decay);
  const MomentBlock<true> first_block(first_moment, block);
  const MomentBlock<false> second_block(second_moment, block);
  UpdateWriter out(weights, block.begin);
  for_each_vector(block.size(), [&](auto slice) HWY_ATTR {
    const Floats gradient = out.load_gradient(slice) * scale, weight = out.load_weight(slice);
    Floats first = slice.load(first_block.values());
    first = hn::MulAdd(gradient - first, rate1, first);
    const Floats second =
        hn::MulAdd(gradient * rate2, gradient, slice.load(second_block.values()) * beta2);
    slice.store(first, first_block.values());
    slice.store(second, second_block.values());
    out.store(
        slice,
        hn::MulAdd(decay, weight, first / hn::MulAdd(hn::Sqrt(second), inverse_correction, eps)),
        weight);
  });
  first_block.store();
  second_block.store();
  out.add_to(sums);
}

HWY_FLATTEN void update_momentum_block(const Weights& weights, Moment moment,
                                       const MomentumUpdate& op, Range block, SquaredNorms& sums) {
  const Floats scale = splat(op.gradient_scale), rate = splat(1 - op.momentum);
  const MomentBlock<true> first_block(moment, block);
  UpdateWriter out(weights, block.begin);
  for_each_vector(block.size(), [&](auto slice) HWY_ATTR {
    const Floats gradient = out.load_gradient(slice) * scale;
    Floats first = slice.load(first_block.values());
    first = hn::MulAdd(gradient - first, rate, first);
    slice.store(first, first_block.values());
    out.store(slice, hn::MulAdd(gradient - first, rate, first), out.load_weight(slice));
  });
  first_block.store();
  out.add_to(sums);
}

// Returns the sum of a row's squares, and adds each to its column's.
HWY_FLATTEN float sum_row_squares(const float* row, int64_t size, float scale, float* column_sums) {
  Floats sums = splat(0);
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    slice.prefetch_ahead(row);
    const Floats x = slice.load(row) * splat(scale), square = x * x;
    slice.add_to(square, column_sums);
    sums = sums + square;
  });
  return hn::ReduceSum(kFloats, sums);
}

HWY_FLATTEN void update_factored_row(const Weights& weights, int64_t row, float row_factor,
                                     const float* column_factors, SquaredNorms& sums) {
  UpdateWriter out(weights, row * weights.column_count);
  for_each_vector(weights.column_count, [&](auto slice) HWY_ATTR {
    out.store(slice, out.load_gradient(slice) * splat(row_factor) * slice.load(column_factors),
              out.load_weight(slice));
  });
  out.add_to(sums);
}

HWY_FLATTEN void apply_update_impl(Weights weights, float decay_factor, float step_size,
                                   Range range) {
  dispatch_type(weights.type, [&]<class T>(T) HWY_ATTR {
    for_each_vector(range.size(), [&](auto slice) HWY_ATTR {
      slice.index += range.begin;
      const Floats weight = hn::NegMulAdd(splat(step_size), slice.load(weights.gradient),
                                          slice.load(weights.master) * splat(decay_factor));
      slice.store(splat(0), weights.gradient);
      slice.store(weight, weights.master);
      if (weights.compute != nullptr) slice.store(weight, static_cast<T*>(weights.compute));
    });
  });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(update_adam_block);
HWY_EXPORT(update_momentum_block);
HWY_EXPORT(sum_row_squares);
HWY_EXPORT(update_factored_row);
HWY_EXPORT(apply_update_impl);

namespace {

constexpr int64_t kTaskValues = 16 * kMomentBlockSize;

// Visits `size` indices in blocks of `block_size` and tasks of `task_size`. The tasks' sums are
// added in order.
template <class Visit>
SquaredNorms sum_blocks(int64_t size, int64_t task_size, int64_t block_size, const Visit& visit) {
  std::vector<SquaredNorms> partial_sums(ceil_div(size, task_size));
  parallel_blocks(size, task_size, [&](Range range) {
    SquaredNorms sums;
    for_each_block(range, block_size, [&](Range block) { visit(block, sums); });
    partial_sums[range.begin / task_size] = sums;
  });
  return std::accumulate(partial_sums.begin(), partial_sums.end(), SquaredNorms(),
                         [](SquaredNorms a, SquaredNorms b) {
                           return SquaredNorms{a.update + b.update, a.weights + b.weights};
                         });
}

}  // namespace

void CpuBackend::compute_adam_update(const Weights& weights, Moment first, Moment second,
                                     const AdamUpdate& op, SquaredNorms* total) {
  *total = sum_blocks(
      weights.size(), kTaskValues, kMomentBlockSize, [&](Range block, SquaredNorms& sums) {
        HWY_DYNAMIC_DISPATCH(update_adam_block)(weights, first, second, op, block, sums);
      });
}

void CpuBackend::compute_momentum_update(const Weights& weights, Moment first,
                                         const MomentumUpdate& op, SquaredNorms* total) {
  *total = sum_blocks(
      weights.size(), kTaskValues, kMomentBlockSize, [&](Range block, SquaredNorms& sums) {
        HWY_DYNAMIC_DISPATCH(update_momentum_block)(weights, first, op, block, sums);
      });
}

void CpuBackend::compute_factored_update(const Weights& weights, float* row_moment,
                                         float* column_moment, const FactoredUpdate& op,
                                         SquaredNorms* total) {
  const int64_t row_count = weights.row_count, column_count = weights.column_count;
  const auto update_moment = [&](float& moment, double mean_square) {
    moment = op.beta * moment + (1 - op.beta) * (mean_square + op.eps);
  };
  std::vector<float> column_values(column_count);
  parallel_sum_rows(
      row_count, column_count, {column_values.data()}, [&](Range range, float* column_sums) {
        for (int64_t row = range.begin; row < range.end; ++row) {
          const float sum = HWY_DYNAMIC_DISPATCH(sum_row_squares)(
              weights.gradient + row * column_count, column_count, op.gradient_scale, column_sums);
          update_moment(row_moment[row], sum / column_count);
        }
      });
  for (int64_t column = 0; column < column_count; ++column) {
    update_moment(column_moment[column], column_values[column] / row_count);
    column_values[column] = 1 / std::sqrt(column_moment[column]);
  }
  const double mean = std::accumulate(row_moment, row_moment + row_count, 0.0) / row_count;
  *total = sum_blocks(
      row_count, ceil_div(kTaskValues, column_count), 1, [&](Range row, SquaredNorms& sums) {
        const double factor = op.gradient_scale * std::sqrt(mean / row_moment[row.begin]);
        HWY_DYNAMIC_DISPATCH(update_factored_row)(weights, row.begin, factor, column_values.data(),
                                                  sums);
      });
}

void CpuBackend::apply_update(const Weights& weights, DeviceScalar decay_factor,
                              DeviceScalar step_size) {
  parallel_blocks(weights.size(), kTaskValues, [&](Range range) {
    HWY_DYNAMIC_DISPATCH(apply_update_impl)(weights, decay_factor.get(), step_size.get(), range);
  });
}

}  // namespace tandem::kernels::cpu
#endif
