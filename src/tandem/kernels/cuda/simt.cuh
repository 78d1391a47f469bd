// All that the kernels use of CUDA beyond thread indices, barriers, shuffles, atomics and math
// functions. The CPU emulation in tests/emulation replaces this header.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "tandem/kernels/cuda/cuda.h"
#include "tandem/kernels/cuda/libraries/runtime.h"

namespace tandem::kernels::cuda {

using BFloat16 = __nv_bfloat16;
using Float16 = __half;

// Two conversions in one instruction, with `low` at the lower address.
__device__ inline uint32_t pack_pair(float low, float high, BFloat16 /*type*/) {
  const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}
__device__ inline uint32_t pack_pair(float low, float high, Float16 /*type*/) {
  const __half2 pair = __floats2half2_rn(low, high);
  return *reinterpret_cast<const uint32_t*>(&pair);
}

// `target` is aligned to 16 bytes.
__device__ inline void add_four_atomically(float* target, const float* values) {
#if __CUDA_ARCH__ >= 900
  atomicAdd(reinterpret_cast<float4*>(target),
            make_float4(values[0], values[1], values[2], values[3]));
#else
  for (int i = 0; i < 4; ++i) atomicAdd(target + i, values[i]);
#endif
}

// The block's one uninitialized T.
template <typename T>
__device__ T& get_shared() {
  __shared__ T storage;
  return storage;
}

// The block's Grid::shared_bytes, aligned to 16.
__device__ inline void* get_dynamic_shared() {
  extern __shared__ uint4 dynamic_storage[];
  return dynamic_storage;
}

// Blocks have one dimension.
struct Grid {
  int64_t block_count, thread_count;
  int64_t shared_bytes = 0;
};

// The number of blocks that the GPU runs concurrently.
template <typename Kernel>
int64_t count_resident_blocks(Kernel kernel, int64_t thread_count) {
  int count = 0;
  check_status(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, thread_count, 0),
               "sizing a grid");
  return int64_t{count} * get_properties().multiprocessor_count;
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, Grid grid, Arguments... arguments) {
  if (grid.block_count == 0) return;
  if (grid.shared_bytes > 0) {
    check_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      grid.shared_bytes),
                 "reserving shared memory");
  }
  kernel<<<grid.block_count, grid.thread_count, grid.shared_bytes,
           static_cast<cudaStream_t>(get_host().get_stream())>>>(arguments...);
  check_status(cudaGetLastError(), "launching a kernel");
}

}  // namespace tandem::kernels::cuda
