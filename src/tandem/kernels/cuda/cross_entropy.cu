// A block handles one row: one pass for the softmax denominator, and one for the gradient. As much
// of the row as fits is cached in shared memory for the second pass.
#include <cfloat>

#include "tandem/kernels/cuda/reduce.cuh"

namespace tandem::kernels::cuda {
namespace {

constexpr int kVectorSize = 8, kMaxThreadCount = 512;
constexpr int kBlocksPerMultiprocessor = 2;  // so that one reads while the other writes

// A sum of exponentials, as (m, s) for s * exp(m).
__device__ float2 add_exponentials(float2 a, float2 b) {
  const float max = fmaxf(a.x, b.x);
  return {max, a.y * __expf(a.x - max) + b.y * __expf(b.x - max)};
}

// The first index of `value` in the row, for all threads of the block.
template <typename T>
__device__ int find_first(const T* row, int size, float value) {
  int& found = get_shared<int>();
  if (threadIdx.x == 0) found = size - 1;
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += blockDim.x) {
    if (static_cast<float>(row[i]) == value) atomicMin(&found, i);
  }
  __syncthreads();
  return found;
}

template <typename T, int N>
__global__ void __launch_bounds__(kMaxThreadCount, kBlocksPerMultiprocessor)
    cross_entropy_rows(CrossEntropy op, int cached_count) {
  constexpr int kInFlight = 8 / sizeof(T);
  T* const cache = static_cast<T*>(get_dynamic_shared());
  const int64_t row = blockIdx.x;
  T* const logits = static_cast<T*>(op.logits) + row * op.stride;
  const int class_count = op.class_count, stride = op.stride, step = blockDim.x * N;
  const int target = op.targets[row];
  const float target_logit = target < 0 ? 0 : static_cast<float>(logits[target]);
  // Calls visit(first column, stored values, values with minus infinity for padding).
  const auto for_each_vector = [&](int count_in_cache, auto visit) {
    for (int start = threadIdx.x * N; start < stride; start += kInFlight * step) {
      Packed<T, N> packed[kInFlight];
#pragma unroll
      for (int p = 0; p < kInFlight; ++p) {
        const int first = start + p * step;
        packed[p] = Columns<N>{first, stride}.load_packed(first < count_in_cache ? cache : logits);
      }
#pragma unroll
      for (int p = 0; p < kInFlight; ++p) {
        const int first = start + p * step;
        if (first >= stride) break;
        Vector<N> x = packed[p].unpack();
        if (first + N > class_count) {
          for (int i = 0; i < N; ++i) x[i] = first + i < class_count ? x[i] : -INFINITY;
        }
        visit(first, packed[p], x);
      }
    }
  };

  float2 total{-FLT_MAX, 0};
  for_each_vector(0, [&](int first, const Packed<T, N>& packed, const Vector<N>& x) {
    Columns<N>{first, cached_count}.store(cache, 0, packed);
    float max = total.x;
    for (int i = 0; i < N; ++i) max = fmaxf(max, x[i]);
    total = {max, total.y * __expf(total.x - max)};
    for (int i = 0; i < N; ++i) total.y += __expf(x[i] - max);
  });
  // Its barriers also order the read of `target_logit` before the writes below.
  total = reduce_block(total, [](float2 a, float2 b) { return add_exponentials(a, b); });
  if (op.full_row_stats != nullptr)
    total = {op.full_row_stats[row].max, expf(op.full_row_stats[row].z)};
  const bool ignored = target == kIgnoredTarget;
  const float z = ignored ? 0 : logf(total.y);
  if (threadIdx.x == 0) {
    op.losses[row] = target < 0 ? 0 : total.x - target_logit + z;
    if (op.z != nullptr) op.z[row] = z;
    if (op.max != nullptr) op.max[row] = total.x;
  }
  if (!op.compute_gradient) return;

  // The z-loss adds this multiple of the softmax, and may subtract it from the largest logit.
  const float z_slope = 2 * op.z_loss.weight * z, softmax_scale = (1 + z_slope) / total.y;
  const bool backprop_through_max =
      op.z_loss.backprop_through_max &&
      (op.full_row_stats == nullptr || op.full_row_stats[row].has_max != 0);
  const int argmax = backprop_through_max ? find_first(logits, class_count, total.x) : -1;
  const auto get_offset = [&](int column) {
    return (column == target ? 1 : 0) + (column == argmax ? z_slope : 0);
  };
  float scale = ignored ? 0 : op.get_gradient_scale();
  if (target >= 0) {
    const float exact =
        (__expf(target_logit - total.x) * softmax_scale - get_offset(target)) * scale;
    scale *= compute_rounding_ratio(exact, static_cast<float>(static_cast<T>(exact)));
  }
  for_each_vector(cached_count, [&](int first, const Packed<T, N>&, Vector<N> x) {
    for (int i = 0; i < N; ++i) x[i] = __expf(x[i] - total.x) * (scale * softmax_scale);
    if (first == (target & -N) || first == (argmax & -N)) {
      for (int i = 0; i < N; ++i) x[i] -= scale * get_offset(first + i);
    }
    Columns<N>{first, stride}.store(logits, 0, x);
  });
}

}  // namespace

void CudaBackend::cross_entropy(const CrossEntropy& op) {
  dispatch_vector<kVectorSize>(op.type, op.stride, {op.logits}, [&]<typename T, int N>(T, Size<N>) {
    constexpr int64_t kMinVectorsPerThread = 4, kOtherSharedBytes = 2048, kElementBytes = sizeof(T);
    const int64_t thread_count = std::min<int64_t>(
        kMaxThreadCount, round_up(ceil_div(op.stride, kMinVectorsPerThread * N), kWarpSize));
    const int64_t capacity =
        (get_properties().shared_bytes_per_multiprocessor / kBlocksPerMultiprocessor -
         kOtherSharedBytes) /
        kElementBytes;
    const int64_t cached_count = op.compute_gradient ? std::min(op.stride, capacity) / N * N : 0;
    launch(cross_entropy_rows<T, N>, {op.row_count, thread_count, cached_count * kElementBytes}, op,
           cached_count);
  });
  if (op.compute_gradient && op.d_bias != nullptr) {
    add_column_sums(op.type, op.row_count, op.stride, op.logits, op.d_bias);
  }
}

}  // namespace tandem::kernels::cuda
