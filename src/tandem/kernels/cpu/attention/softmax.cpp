// Softmax, for attention and for the loss.
#include "tandem/kernels/cpu/attention/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "tandem/kernels/cpu/cpu_backend.h"
#include "tandem/kernels/cpu/scratch.h"
#include "tandem/kernels/cpu/threads.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "tandem/kernels/cpu/attention/softmax.cpp"
#include <hwy/foreach_target.h>

#include "tandem/kernels/cpu/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tandem::kernels::cpu::HWY_NAMESPACE {
namespace {

// Always finite, so that a row of minus infinity gets weights of zero.
template <class T>
HWY_INLINE float find_max(const T* row, int64_t size) {
  constexpr float kLowest = std::numeric_limits<float>::lowest();
  Floats max = splat(kLowest);
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    max = hn::Max(max, slice.fill_tail(slice.load(row), kLowest));
  });
  return hn::ReduceMax(kFloats, max);
}

// Calls visit(slice, exp(scale * (row - shift))) for each vector, and returns the sum of all
// values.
template <class Result, class T, class Visit>
HWY_INLINE float exponentiate(const T* row, int64_t size, float shift, float scale,
                              const Visit& visit) {
  Floats sums = splat(0);
  for_each_vector(size, [&](auto slice) HWY_ATTR {
    const Floats value =
        slice.fill_tail(exp2<Result>((slice.load(row) - splat(shift)) * splat(scale * kLog2E)));
    sums += value;
    visit(slice, value);
  });
  return hn::ReduceSum(kFloats, sums);
}

HWY_INLINE RowDropout make_row_dropout(const ScoreTile& tile, int64_t query) {
  const Dropout& dropout = tile.op.dropout;
  if (dropout.token_keys == nullptr) return {dropout, 0};
  return {dropout,
          compute_stream_bits(dropout.get_token_stream(tile.first_token + query), tile.head),
          tile.first_key};
}

HWY_FLATTEN void tile_forward(const ScoreTile& tile, OnlineSoftmaxState* softmax_states,
                              const Matrix& weights, const Matrix& sums) {
  const float scale = tile.op.scale;
  // In a separate loop, the rows' dependency chains overlap.
  for (int64_t query = 0; query < tile.query_count; ++query) {
    auto& [max, sum] = softmax_states[query];
    const float new_max = std::max(max, find_max(tile.scores.row<float>(query), tile.key_count));
    const Floats correction = exp2<float>(splat((max - new_max) * (scale * kLog2E)));
    max = new_max;
    sum *= hn::GetLane(correction);
    auto* row = sums.row<float>(query);
    for_each_vector(tile.op.head_size,
                    [&](auto slice) HWY_ATTR { slice.store(slice.load(row) * correction, row); });
  }
  dispatch_type(weights.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t query = 0; query < tile.query_count; ++query) {
      const RowDropout dropout = make_row_dropout(tile, query);
      T* row = weights.row<T>(query);
      softmax_states[query].sum += exponentiate<T>(
          tile.scores.row<float>(query), tile.key_count, softmax_states[query].max, scale,
          [&](auto slice, Floats value)
              HWY_ATTR { slice.store(dropout.apply_unscaled(value, slice.index), row); });
    }
  });
}

HWY_FLATTEN void finish_softmax_impl(const Attention& op, int64_t query_count,
                                     const OnlineSoftmaxState* softmax_states, const Matrix& sums,
                                     const Matrix& out, const Matrix& log_sum_exp) {
  // The dropout scale is applied here, so it is not rounded with the weights, whose maximum stays
  // exactly 1.
  const float dropout_scale = op.dropout.token_keys != nullptr ? op.dropout.scale : 1;
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t query = 0; query < query_count; ++query) {
      const auto [max, sum] = softmax_states[query];
      const Floats scale = splat(sum == 0 ? 0 : dropout_scale / sum);
      for_each_vector(op.head_size, [&](auto slice) HWY_ATTR {
        slice.store(slice.load(sums.row<float>(query)) * scale, out.row<T>(query));
      });
      *log_sum_exp.row<float>(query) = sum == 0 ? 0 : max + std::log(sum) / op.scale;
    }
  });
}

HWY_FLATTEN void compute_row_statistics_impl(const Attention& op, int64_t query_count,
                                             const Matrix& out, const Matrix& d_out,
                                             const Matrix& log_sum_exp, RowStatistics* rows) {
  constexpr int64_t kPrefetchDistance = 16;  // the row stride defeats the hardware prefetcher
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t query = 0; query < query_count; ++query) {
      Floats dots = splat(0);
      for_each_vector(op.head_size, [&](auto slice) HWY_ATTR {
        prefetch(out.row<T>(query + kPrefetchDistance) + slice.index);
        prefetch(d_out.row<T>(query + kPrefetchDistance) + slice.index);
        dots = hn::MulAdd(slice.load(out.row<T>(query)), slice.load(d_out.row<T>(query)), dots);
      });
      rows[query] = {*log_sum_exp.row<float>(query), hn::ReduceSum(kFloats, dots)};
    }
  });
}

HWY_FLATTEN void tile_backward(const ScoreTile& tile, const RowStatistics* rows,
                               const Matrix& d_weights, const Matrix& weights,
                               const Matrix& d_scores, const Matrix& d_bias) {
  const float scale = tile.op.scale;
  dispatch_type(weights.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t query = 0; query < tile.query_count; ++query) {
      const RowStatistics statistics = rows[query];
      const RowDropout dropout = make_row_dropout(tile, query);
      const float* d_weight_row = d_weights.row<float>(query);
      T *weight_row = weights.row<T>(query), *d_score_row = d_scores.row<T>(query);
      auto* d_bias_row = d_bias.at(query).row<float>(0);
      const auto visit = [&](auto slice, Floats weight) HWY_ATTR {
        const Floats weight_after_dropout = dropout(weight, slice.index);
        const Floats d_score = hn::MulSub(weight_after_dropout, slice.load(d_weight_row),
                                          weight * splat(statistics.out_dot)) *
                               splat(scale);
        slice.store(weight_after_dropout, weight_row);
        slice.store(d_score, d_score_row);
        if (d_bias_row != nullptr) slice.add_to(d_score, d_bias_row);
      };
      exponentiate<T>(tile.scores.row<float>(query), tile.key_count, statistics.log_sum_exp, scale,
                      visit);
    }
  });
}

// `exponentials` is a float32 buffer for one row. The gradient is added to `sums` unless that is
// null.
template <class T>
HWY_FLATTEN void compute_row_loss(CrossEntropy op, int64_t row, float* exponentials, float* sums) {
  constexpr int64_t kChunkSize = 2048;  // summed in float32; the chunk sums are added in double
  T* logits = static_cast<T*>(op.logits) + row * op.stride;
  const float max =
      op.full_row_stats != nullptr ? op.full_row_stats[row].max : find_max(logits, op.class_count);
  double sum = 0;
  for (int64_t start = 0; start < op.class_count; start += kChunkSize) {
    sum += exponentiate<float>(logits + start, std::min(kChunkSize, op.class_count - start), max, 1,
                               [&](auto slice, Floats value) HWY_ATTR {
                                 slice.store(value, exponentials + start);
                                 prefetch(logits + op.stride + start + slice.index);
                               });
  }
  const int32_t target = op.targets[row];
  if (op.full_row_stats != nullptr) sum = std::exp(double{op.full_row_stats[row].z});
  const double z = target == kIgnoredTarget ? 0 : std::log(sum);
  op.losses[row] = target < 0 ? 0 : z + (max - hwy::ConvertScalarTo<float>(logits[target]));
  if (op.z != nullptr) op.z[row] = z;
  if (op.max != nullptr) op.max[row] = max;
  if (!op.compute_gradient) return;

  // The z-loss adds this multiple of the softmax to the gradient.
  const double z_slope = 2 * op.z_loss.weight * z;
  op.gradient_scale = target == kIgnoredTarget ? 0 : op.get_gradient_scale() * (1 + z_slope);
  if (target >= 0) exponentials[target] -= sum / (1 + z_slope);
  if (op.z_loss.backprop_through_max &&
      (op.full_row_stats == nullptr || op.full_row_stats[row].has_max != 0)) {
    const auto is_max = [max](T logit) { return hwy::ConvertScalarTo<float>(logit) == max; };
    exponentials[std::find_if(logits, logits + op.class_count - 1, is_max) - logits] -=
        sum * z_slope / (1 + z_slope);
  }
  const float target_gradient = target < 0 ? 0 : exponentials[target] * op.gradient_scale / sum;
  const auto rounded = hwy::ConvertScalarTo<float>(hwy::ConvertScalarTo<T>(target_gradient));
  const Floats scale =
      splat(op.gradient_scale / sum * compute_rounding_ratio(target_gradient, rounded));
  for_each_vector(op.class_count, [&](auto slice) HWY_ATTR {
    const Floats gradient = slice.load(exponentials) * scale;
    slice.store(gradient, logits);
    if (sums != nullptr) slice.add_to(gradient, sums);
  });
  std::fill(logits + op.class_count, logits + op.stride, T{});
}

void compute_losses(const CrossEntropy& op, Range rows, float* sums) {
  Scratch scratch;
  auto* exponentials = scratch.allocate<float>(op.class_count);
  dispatch_type(op.type, [&]<class T>(T) HWY_ATTR {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      compute_row_loss<T>(op, row, exponentials, sums);
  });
}

}  // namespace
}  // namespace tandem::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tandem::kernels::cpu {

HWY_EXPORT(tile_forward);
HWY_EXPORT(finish_softmax_impl);
HWY_EXPORT(compute_row_statistics_impl);
HWY_EXPORT(tile_backward);
HWY_EXPORT(compute_losses);

void softmax_tile(const ScoreTile& tile, OnlineSoftmaxState* softmax_states, const Matrix& weights,
                  const Matrix& sums) {
  HWY_DYNAMIC_DISPATCH(tile_forward)(tile, softmax_states, weights, sums);
}

void finish_softmax(const Attention& op, int64_t query_count,
                    const OnlineSoftmaxState* softmax_states, const Matrix& sums, const Matrix& out,
                    const Matrix& log_sum_exp) {
  HWY_DYNAMIC_DISPATCH(finish_softmax_impl)(op, query_count, softmax_states, sums, out,
                                            log_sum_exp);
}

void compute_row_statistics(const Attention& op, int64_t query_count, const Matrix& out,
                            const Matrix& d_out, const Matrix& log_sum_exp, RowStatistics* rows) {
  HWY_DYNAMIC_DISPATCH(compute_row_statistics_impl)(op, query_count, out, d_out, log_sum_exp, rows);
}

void softmax_tile_backward(const ScoreTile& tile, const RowStatistics* rows,
                           const Matrix& d_weights, const Matrix& weights, const Matrix& d_scores,
                           const Matrix& d_bias) {
  HWY_DYNAMIC_DISPATCH(tile_backward)(tile, rows, d_weights, weights, d_scores, d_bias);
}

void CpuBackend::cross_entropy(const CrossEntropy& op) {
  const auto run = [&](Range rows, float* sums = nullptr) {
    HWY_DYNAMIC_DISPATCH(compute_losses)(op, rows, sums);
  };
  if (op.compute_gradient && op.d_bias != nullptr) {
    parallel_sum_rows(op.row_count, op.class_count, {op.d_bias}, run);
  } else {
    parallel_rows(op.row_count, op.class_count, run);
  }
}

}  // namespace tandem::kernels::cpu
#endif
