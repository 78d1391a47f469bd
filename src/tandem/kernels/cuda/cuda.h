// Kernels for the current NVIDIA GPU. Sums across rows use atomic additions, so results are
// reproducible only up to rounding.
#pragma once

#include <memory>

#include "tandem/kernels/backend.h"

namespace tandem::kernels::cuda {

// Callbacks into the tensor library.
struct Host {
  // The cudaStream_t on which to queue work.
  void* (*get_stream)();
  // Device memory, aligned to 256 bytes. It may be released once the work that uses it is queued.
  std::shared_ptr<void> (*allocate)(int64_t bytes);
};

// Call it before any kernel.
void set_host(const Host& host);
const Host& get_host();

// Lets float32 GEMMs round their operands to 10 bits of mantissa.
void allow_tf32(bool allowed);

// cuBLASLt and custom kernels. It supports every op except for a few very wide cases.
Backend& get_backend();
// Attention only.
Backend& get_cudnn_backend();

}  // namespace tandem::kernels::cuda
