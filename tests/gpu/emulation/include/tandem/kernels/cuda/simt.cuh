// Replaces src/kernels/cuda/simt.cuh and CUDA's built-ins, so that the kernels compile as C++.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "gpu/emulation/emulation.h"
#include "gpu/emulation/fibers.h"
#include "tandem/kernels/cuda/cuda.h"

#define __global__
#define __device__
#define __launch_bounds__(...)

namespace tandem::kernels::cuda {

using emulation::blockDim;
using emulation::blockIdx;
using emulation::threadIdx;

struct float2 {
  float x, y;
};

struct BFloat16 {
  BFloat16() = default;
  explicit BFloat16(float x) {
    const auto word = std::bit_cast<uint32_t>(x);
    bits = std::isnan(x) ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }

  uint16_t bits;
};
using Float16 = _Float16;

template <typename T>
uint32_t pack_pair(float low, float high, T /*type*/) {
  return std::bit_cast<uint16_t>(static_cast<T>(low)) |
         uint32_t{std::bit_cast<uint16_t>(static_cast<T>(high))} << 16;
}

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a < b ? b : a; }
inline int __popc(uint32_t x) { return std::popcount(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
#define __expf expf  // the C library reserves the name

inline void __syncthreads() { emulation::wait_for_block(); }
inline float __shfl_xor_sync(uint32_t /*mask*/, float x, int distance) {
  return emulation::exchange_in_warp(x, distance);
}

// One fiber runs at a time.
template <typename T>
void atomicAdd(T* target, T value) {
  *target += value;
}
inline void atomicMin(int* target, int value) { *target = min(*target, value); }
inline void add_four_atomically(float* target, const float* values) {
  struct alignas(16) Four {
    float values[4];
  };
  for (int i = 0; i < 4; ++i) reinterpret_cast<Four*>(target)->values[i] += values[i];
}

// The storage is poisoned at the start of each block.
template <typename T>
T& get_shared() {
  static T storage;
  static uint64_t owner = 0;
  if (std::exchange(owner, emulation::block_serial) != emulation::block_serial) {
    std::memset(static_cast<void*>(&storage), 0xFF, sizeof storage);
  }
  return storage;
}
inline void* get_dynamic_shared() { return emulation::dynamic_shared; }

struct Grid {
  int64_t block_count, thread_count;
  int64_t shared_bytes = 0;
};

template <typename Kernel>
int64_t count_resident_blocks(Kernel /*kernel*/, int64_t /*thread_count*/) {
  return int64_t{2} * get_properties().multiprocessor_count;
}

template <typename Kernel, typename... Arguments>
void launch(Kernel kernel, Grid grid, Arguments... arguments) {
  emulation::enqueue([=] {
    emulation::run_grid(grid.block_count, grid.thread_count, grid.shared_bytes,
                        [&] { kernel(arguments...); });
  });
}

}  // namespace tandem::kernels::cuda
