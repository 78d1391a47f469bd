// Passes over flat float32 buffers. A block handles one chunk, and a thread every 256th value of
// it, so no alignment is needed.
#pragma once

#include "tandem/kernels/cuda/reduce.cuh"

namespace tandem::kernels::cuda {

constexpr int kFlatThreadCount = 256;

// A thread's N values of the block's chunk. Those past `size` read as 0 and are not written.
template <int N>
struct Chunk {
  int64_t size;

  static Grid make_grid(int64_t size) {
    return {ceil_div(size, N * kFlatThreadCount), kFlatThreadCount};
  }

  __device__ int64_t get_index(int i) const {
    return (int64_t{blockIdx.x} * N + i) * kFlatThreadCount + threadIdx.x;
  }

  template <typename T>
  __device__ Vector<N> load(const T* array) const {
    Vector<N> x;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (get_index(i) < size) x[i] = array[get_index(i)];
    }
    return x;
  }

  // A null array is skipped.
  template <typename T>
  __device__ void store(T* array, const Vector<N>& x) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (array != nullptr && get_index(i) < size) array[get_index(i)] = static_cast<T>(x[i]);
    }
  }
};

template <int N>
__device__ float compute_squared_norm(const Vector<N>& x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) sum += x[i] * x[i];
  return sum;
}

}  // namespace tandem::kernels::cuda
