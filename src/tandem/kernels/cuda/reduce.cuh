// Reductions over the threads of a warp or a block. Every thread must call, and gets the result.
#pragma once

#include "tandem/kernels/cuda/vector.cuh"

namespace tandem::kernels::cuda {

constexpr int kWarpSize = 32;
constexpr uint32_t kAllLanes = ~0U;

// Over each aligned group of `lane_count` lanes, which is a power of 2.
__device__ inline float sum_lanes(float x, int lane_count = kWarpSize) {
  for (int distance = lane_count / 2; distance > 0; distance /= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

struct WarpResults {
  float2 values[kWarpSize];
};

// The block size must be a multiple of the warp size.
template <typename Combine>
__device__ float2 reduce_block(float2 value, Combine combine) {
  auto& results = get_shared<WarpResults>();
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value = combine(value, float2{__shfl_xor_sync(kAllLanes, value.x, distance),
                                  __shfl_xor_sync(kAllLanes, value.y, distance)});
  }
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % kWarpSize == 0) results.values[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  value = results.values[0];
  for (uint32_t warp = 1; warp < blockDim.x / kWarpSize; ++warp) {
    value = combine(value, results.values[warp]);
  }
  return value;
}

__device__ inline float2 sum_block(float x, float y = 0) {
  return reduce_block({x, y}, [](float2 a, float2 b) { return float2{a.x + b.x, a.y + b.y}; });
}

// Adds up the vectors of the threads whose indices are equal modulo `period`. Threads below
// `period` get the sums.
template <int kThreadCount, int N>
__device__ Vector<N> sum_periodically(Vector<N> x, int period) {
  auto& all = get_shared<float[N][kThreadCount]>();
  __syncthreads();  // an earlier call may still be reading
#pragma unroll
  for (int i = 0; i < N; ++i) all[i][threadIdx.x] = x[i];
  __syncthreads();
  if (static_cast<int>(threadIdx.x) >= period) return x;
  for (int thread = threadIdx.x + period; thread < kThreadCount; thread += period) {
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] += all[i][thread];
  }
  return x;
}

}  // namespace tandem::kernels::cuda
