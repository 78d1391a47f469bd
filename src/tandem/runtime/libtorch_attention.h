// The GPU attention kernels inside LibTorch, on packed sequences.
#pragma once

#include "tandem/kernels/backend.h"

namespace tandem::runtime {

// FlashAttention-2: bf16 or fp16, on compute capability 8.0 and later.
kernels::Backend& get_flash_backend();
// The memory-efficient kernel: any type, without dropout.
kernels::Backend& get_efficient_backend();

}  // namespace tandem::runtime
