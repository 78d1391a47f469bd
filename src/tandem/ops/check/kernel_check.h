// Compares a kernel with its reference implementation on the current device.
#pragma once

#include <c10/core/Device.h>

#include <string>

#include "tandem/kernels/backend.h"

namespace tandem::ops {

// Relative errors, each the maximum over all tensors.
struct KernelErrors {
  double forward = 0, backward = 0, tolerance = 0;
  std::string failure;  // the message of any exception

  bool passed() const { return failure.empty() && forward <= tolerance && backward <= tolerance; }
};

// On random inputs with the widths, lengths and options of `op`. It reads none of `op`'s arrays.
KernelErrors compare_with_reference(kernels::Backend& backend, c10::Device device,
                                    const kernels::Op& op);

// The same on the GPU, once for each signature. Passes are cached on disk for this GPU model, its
// libraries and this build. A failure is logged.
bool passes_kernel_check(kernels::Backend& backend, const kernels::Op& op);

// Of a forward and a backward pass over `token_count` tokens: "712 TFLOP/s" or "2,810 GB/s". The
// bytes are the minimum that the op must read and write.
std::string measure_rate(kernels::Backend& backend, c10::Device device, const kernels::Op& op,
                         int64_t token_count);

}  // namespace tandem::ops
