// The threads of a block, as fibers on one CPU thread.
#pragma once

#include <cstdint>

namespace tandem::emulation {

struct ThreadIndex {
  uint32_t x;
};
// NOLINTNEXTLINE(readability-identifier-naming): CUDA's names
inline ThreadIndex threadIdx, blockIdx, blockDim;

inline uint64_t block_serial = 0;  // counts the blocks of all launches
inline void* dynamic_shared = nullptr;

void wait_for_block();
// Returns the `value` of the lane whose index is this lane's XOR `distance`.
float exchange_in_warp(float value, int distance);

}  // namespace tandem::emulation
