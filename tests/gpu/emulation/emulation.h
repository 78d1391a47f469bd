// The CPU emulation of the CUDA back end: declarations shared by its components and the tests.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "tandem/kernels/cuda/libraries/runtime.h"

namespace tandem::emulation {

struct Settings {
  // Few multiprocessors and little shared memory make small inputs take the paths of large ones.
  kernels::cuda::Properties properties{.name = "emulated GPU",
                                       .capability = 90,
                                       .multiprocessor_count = 2,
                                       .shared_bytes_per_multiprocessor = 16 << 10};
  // If positive, a launch runs only this many of its last blocks.
  int64_t last_block_count = 0;
  // A fault for the cuDNN double: "wrong-gradient" or "coarse-dropout".
  std::string cudnn_fault;
};
Settings& get_settings();

// Runs `work` immediately. A graph capture also records it, with its captured pointers and scalars.
void enqueue(const std::function<void()>& work);

// Calls `kernel` once for each thread of each block.
void run_grid(int64_t block_count, int64_t thread_count, int64_t shared_bytes,
              const std::function<void()>& kernel);

}  // namespace tandem::emulation
